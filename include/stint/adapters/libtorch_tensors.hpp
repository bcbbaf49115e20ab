#pragma once

#include <torch/types.h>

#include <string>
#include <utility>

#include <stint/core/state.hpp>

// Lets LibTorch's tensors take part in collectives and in a state.
namespace stint::libtorch {

inline dtype to_dtype(torch::ScalarType type) {
  using enum torch::ScalarType;
  for (const auto& [theirs, ours] : {std::pair{Byte, dtype::u8},
                                     {UInt16, dtype::u16},
                                     {UInt32, dtype::u32},
                                     {UInt64, dtype::u64},
                                     {Char, dtype::i8},
                                     {Short, dtype::i16},
                                     {Int, dtype::i32},
                                     {Long, dtype::i64},
                                     {Half, dtype::f16},
                                     {BFloat16, dtype::bf16},
                                     {Float, dtype::f32},
                                     {Double, dtype::f64},
                                     {Float8_e4m3fn, dtype::f8_e4m3},
                                     {Float8_e5m2, dtype::f8_e5m2},
                                     {Float8_e8m0fnu, dtype::f8_e8m0},
                                     {Float4_e2m1fn_x2, dtype::f4_e2m1_x2},
                                     {Bool, dtype::boolean}}) {
    if (theirs == type) return ours;
  }
  throw config_error{std::string{"stint has no dtype for "} + c10::toString(type)};
}

/// The tensor's memory, for a collective. The view does not keep the tensor alive.
inline view view_of(const torch::Tensor& tensor) {
  if (tensor.layout() != torch::kStrided || !tensor.is_contiguous()) {
    throw config_error{"a tensor must be dense and contiguous; call contiguous() on it first"};
  }
  return {tensor.data_ptr(), static_cast<std::size_t>(tensor.numel()),
          to_dtype(tensor.scalar_type())};
}

/// As `state::add`. The global shape is the tensor's own, unless `where` has one. The state
/// keeps the memory alive, and a job notices if the program goes on with other memory.
inline void add(state& whole, const std::string& name, const torch::Tensor& tensor,
                layout where = {}) {
  view memory;
  try {
    memory = view_of(tensor);
  } catch (const config_error& problem) {
    throw config_error{"'" + name + "': " + problem.what()};
  }
  if (where.shape.empty())
    where.shape = stint::detail::in_values(tensor.sizes().vec(), memory.type());
  whole.add(name, memory, std::move(where));
  const auto is_abandoned = [storage = tensor.storage()] { return storage.use_count() == 1; };
  stint::detail::state_access::of(whole).borrowed[name] = is_abandoned;
}

}  // namespace stint::libtorch
