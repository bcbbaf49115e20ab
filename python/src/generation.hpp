#pragma once

// Binds `stint::generation`.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "backend.hpp"
#include "conversions.hpp"

namespace binding {

/// What Python holds of a generation. It may outlive that, and then refuses all calls.
class generation_handle {
 public:
  generation_handle(generation& live, std::shared_ptr<streams> all)
      : live_{&live}, streams_{std::move(all)} {}

  generation_handle(const generation_handle&) = delete;
  generation_handle& operator=(const generation_handle&) = delete;

  generation* operator->() const {
    if (live_ == nullptr) throw stint::config_error{"this generation has ended; use the new one"};
    return live_;
  }

  stream& stream_of(std::uintptr_t handle) const { return streams_->of(handle); }

  /// A communicator can know of a fault before the generation does.
  void wait_for(backend& group) try { group.wait(); } catch (const stint::regroup& problem) {
    failure_ = problem.what();
    throw;
  }

  void throw_if_over() const {
    if (failure_) throw stint::regroup{*failure_};
    (*this)->throw_if_over();
  }

  /// The registration lasts until `end`, since the library calls it when the generation ends.
  void watch(stint::foreign_traffic traffic) {
    watched_.push_back((*this)->watch(std::move(traffic)));
  }

  /// Rank 0's text, for what must be known before PyTorch has a group.
  std::string broadcast(std::string text) {
    text.resize(256);
    auto& world = (*this)->world();
    auto& on = stream_of(0);
    const auto where = world.device();
    const auto buffer = where.allocate(text.size());
    where.copy(buffer.get(), text.data(), text.size(), on);
    world.broadcast({buffer.get(), text.size(), stint::dtype::u8}, 0, on);
    wait_for(world);
    where.copy(text.data(), buffer.get(), text.size(), on);
    on.synchronize();
    return text.substr(0, text.find('\0'));
  }

  void end() {
    live_ = nullptr;
    watched_.clear();
  }

 private:
  generation* live_;
  std::shared_ptr<streams> streams_;
  std::optional<std::string> failure_;
  std::vector<stint::registration> watched_;
};

inline stint::step_report report_of(std::optional<double> loss, bool skip, double flops) {
  return {.loss = std::move(loss), .flops = flops, .skip = skip, .local_loss = loss};
}

inline void bind_steps(nb::class_<generation_handle>& type) {
  using handle = generation_handle;
  type.def(
          "restore",
          [](handle& gen, stint::state& whole, const std::optional<nb::callable>& initialise) {
            const std::function<void()> given = [&] { call(*initialise); };
            return name_of(gen->restore(whole, initialise ? given : nullptr));
          },
          nb::arg(), nb::arg().none(), without_gil{})
      .def(
          "steps_remain", [](handle& gen, std::int64_t total) { return gen->steps_remain(total); },
          without_gil{})
      .def(
          "commit",
          [](handle& gen, std::uintptr_t on, const nb::callable& update, bool communicates,
             const stint::step_report& report) {
            const std::function<void()> apply = [&] { call(update); };
            return communicates
                       ? gen->commit(gen.stream_of(on), stint::communicating{apply}, report)
                       : gen->commit(gen.stream_of(on), apply, report);
          },
          without_gil{})
      .def(
          "begin_commit",
          [](handle& gen, std::uintptr_t on, const stint::step_report& report) {
            return gen->begin_commit(gen.stream_of(on), report);
          },
          without_gil{})
      .def(
          "end_commit",
          [](handle& gen, std::uintptr_t on, const stint::step_report& report) {
            gen->end_commit(gen.stream_of(on), report);
          },
          without_gil{})
      .def("finish", [](handle& gen) { gen->finish(); }, without_gil{});
}

inline void bind_generation(nb::module_& module) {
  using handle = generation_handle;
  using field = std::variant<std::int64_t, double, std::string>;
  nb::class_<stint::registration>(module, "Registration")
      .def("end", [](stint::registration& held) { held.reset(); }, without_gil{});
  nb::class_<stint::step_report>(module, "Report")
      .def(nb::new_(&report_of), nb::arg().none(), nb::arg(), nb::arg());

  nb::class_<handle> type{module, "Generation"};
  bind_steps(type);
  type.def_prop_ro("number", [](handle& gen) { return gen->number(); })
      .def_prop_ro("rank", [](handle& gen) { return gen->mesh().rank(); })
      .def_prop_ro("size", [](handle& gen) { return gen->mesh().size(); })
      .def_prop_ro("step", [](handle& gen) { return gen->step(); })
      .def_prop_ro("is_coordinator", [](handle& gen) { return gen->is_coordinator(); })
      .def_prop_ro("is_stopping", [](handle& gen) { return gen->is_stopping(); })
      .def("axes",
           [](handle& gen) {
             std::vector<std::tuple<std::string, int, int>> axes;
             for (const auto& [name, size] : gen->mesh().axes())
               axes.emplace_back(name, size, gen->mesh().stride_of(name));
             return axes;
           })
      .def("throw_if_over", &handle::throw_if_over, without_gil{})
      .def("broadcast", &handle::broadcast, without_gil{})
      .def(
          "watch",
          [](handle& gen, std::string name, std::function<void()> abort) {
            gen.watch({.name = std::move(name), .abort = std::move(abort)});
          },
          without_gil{})
      .def(
          "section",
          [](handle& gen, const std::string& name, double limit) {
            return gen->section(name, stint::seconds{limit});
          },
          without_gil{})
      .def(
          "record",
          [](handle& gen, std::string name, const std::map<std::string, field>& given) {
            std::map<std::string, stint::event::value> fields;
            for (const auto& each : given)
              std::visit([&](const auto& value) { fields[each.first] = value; }, each.second);
            gen->record(std::move(name), std::move(fields));
          },
          without_gil{});
}

}  // namespace binding
