#pragma once

#include <ATen/record_function.h>
#include <torch/types.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace stint::detail {

/// A call's arguments. `RecordFunction::inputs` fails an assertion unless the program and LibTorch
/// agree on NDEBUG, so this reads the private member, which an explicit instantiation may name.
inline c10::ArrayRef<const c10::IValue> inputs_of(const at::RecordFunction& record);

template <auto Inputs>
struct inputs_access {
  friend c10::ArrayRef<const c10::IValue> inputs_of(const at::RecordFunction& record) {
    return record.*Inputs;
  }
};
template struct inputs_access<&at::RecordFunction::inputs_>;

inline torch::Tensor state_of(at::Generator generator) {
  const std::scoped_lock lock{generator.mutex()};
  return generator.get_state();
}

/// Reports the ATen operators that this thread calls, as the profiler does. It leaves out those
/// that other operators call, and all of a backward pass but the hooks on its leaves.
class operator_tracer {
 public:
  struct call {
    std::string_view name;  ///< "mul" for `aten::mul`, `aten::mul_` and `aten::_foreach_mul_`.
    bool is_in_place;
    bool has_out;  ///< Whether it writes to its last input.
    std::vector<c10::IValue> inputs, outputs;
    torch::Tensor generator_state{};  ///< Before the call, if a generator is among the inputs.
  };

  using handler = std::function<void(const call&)>;

  explicit operator_tracer(handler on_return)
      : handler_{std::make_shared<handler>(std::move(on_return))} {
    include_this_thread();
  }
  operator_tracer(const operator_tracer&) = delete;
  operator_tracer& operator=(const operator_tracer&) = delete;
  ~operator_tracer() { at::removeCallback(callback_); }

  /// For the thread on which autograd runs a GPU's backward pass.
  void include_this_thread() const { thread_handler = handler_; }

  /// The arguments of the outermost operator or autograd node that this thread is in.
  static const std::vector<c10::IValue>& current_inputs() { return inputs; }

 private:
  /// Whether `record` is an operator or a step of a backward pass, whose parts are not reported.
  static bool is_opaque(const at::RecordFunction& record) {
    const std::string_view name = record.name();
    return name.find("::") != std::string_view::npos &&
           name != "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad";
  }

  /// Replaces each list by its elements, or by `count` of them from `index` on.
  static std::vector<c10::IValue> flatten(const std::vector<c10::IValue>& values,
                                          std::size_t index = 0,
                                          std::size_t count = std::dynamic_extent) {
    std::vector<c10::IValue> flat;
    for (const auto& each : values) {
      const auto part =
          each.isList() ? each.toListRef().slice(index) : c10::ArrayRef<c10::IValue>(&each, 1);
      flat.insert(flat.end(), part.begin(), part.begin() + std::min(count, part.size()));
    }
    return flat;
  }

  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& record) {
    if (!is_opaque(record) || depth++ > 0) return nullptr;
    inputs.assign(inputs_of(record).begin(), inputs_of(record).end());
    for (const auto& each : inputs) {
      if (each.isGenerator()) generator_state = state_of(each.toGenerator());
    }
    return nullptr;
  }

  static void leave(const at::RecordFunction& record, at::ObserverContext* /*context*/) {
    if (!is_opaque(record) || --depth > 0) return;
    const auto arguments = std::exchange(inputs, {});
    const auto on_return = thread_handler.lock();
    std::string_view name = record.name();
    const auto strip = [&](std::string_view prefix) {
      const bool has_prefix = name.starts_with(prefix);
      if (has_prefix) name.remove_prefix(prefix.size());
      return has_prefix;
    };
    if (!on_return || !strip("aten::")) return;
    const bool is_in_place = name.ends_with('_');
    if (is_in_place) name.remove_suffix(1);
    const at::DisableRecordFunctionGuard unreported;
    if (!is_in_place || !strip("_foreach_")) {
      const bool has_out = std::string_view{record.overload_name()}.ends_with("out");
      return (*on_return)({name, is_in_place, has_out, flatten(arguments),
                           flatten(record.outputs()), generator_state});
    }
    for (std::size_t i = 0; i < arguments[0].toListRef().size(); ++i) {
      const auto row = flatten(arguments, i, 1);
      (*on_return)({name, true, false, row, {row[0]}});
    }
  }

  static inline thread_local std::weak_ptr<handler> thread_handler;
  static inline thread_local std::vector<c10::IValue> inputs;
  static inline thread_local torch::Tensor generator_state;
  static inline thread_local int depth = 0;
  std::shared_ptr<handler> handler_;
  at::CallbackHandle callback_ = at::addThreadLocalCallback(
      at::RecordFunctionCallback{enter, leave}.needsInputs(true).needsOutputs(true));
};

}  // namespace stint::detail
