#pragma once

// Binds `stint::state` and `stint::sampler`.
#include <nanobind/stl/vector.h>

#include <cstring>
#include <string>
#include <vector>

#include <stint/core/state.hpp>
#include <stint/data/sampler.hpp>

#include "conversions.hpp"

namespace binding {

/// What ranks compare of a pickle, which follows its length in four bytes.
inline std::vector<std::byte> pickle_bits(const std::byte* value) {
  std::uint32_t length = 0;
  std::memcpy(&length, value, sizeof length);
  return {value, value + sizeof length + length};
}

inline void bind_state(nb::module_& module) {
  using stint::dims;
  using stint::state;
  using stint::detail::state_access;
  nb::class_<state>(module, "State")
      .def(nb::init<>())
      .def(
          "add",
          [](state& whole, const std::string& name, const elements& data, const dims& shape,
             const dims& offsets, const dims& extents, const std::vector<std::string>& split_over) {
            whole.add(name, view_of(data), {shape, stint::box{offsets, extents}, split_over});
          })
      .def("add_small",
           [](state& whole, const std::string& name, const elements& data, const dims& shape,
              bool is_shared_pickle) {
             state_access::add_small(whole, name, view_of(data), shape);
             if (is_shared_pickle)
               state_access::of(whole).small_values.at(name).value_bits = pickle_bits;
           })
      .def("remove", &state::remove);

  nb::class_<stint::sampler>(module, "Sampler")
      .def(nb::init<std::uint64_t, std::uint64_t>())
      .def("add_to", [](stint::sampler& order, state& whole,
                        const std::string& name) { order.add_to(whole, name); })
      .def("next", [](stint::sampler& order, std::int64_t batch, int index,
                      int count) { return order.next(batch, {index, count}); })
      .def_prop_ro("cursor", &stint::sampler::cursor);
}

}  // namespace binding
