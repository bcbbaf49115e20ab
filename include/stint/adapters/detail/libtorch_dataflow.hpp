#pragma once

#include <torch/types.h>

#include <algorithm>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/adapters/detail/libtorch_tracer.hpp>

namespace stint::detail {

/// Follows two kinds of value through a step's operators: gradients that await their sum over the
/// ranks, and random numbers that a restore would not repeat.
///
/// A loop may apply `f` to a gradient before the sum if f(a) + f(b) = f(a + b). Values cannot show
/// that, since clipping changes nothing below its limit, and version counters miss what is written
/// through `data()`. So the operators decide, and their results are recorded for each storage.
class dataflow {
 public:
  /// What a storage's contents were computed from.
  struct origin {
    bool is_gradient = false;
    std::string nonlinear_operator{};  ///< The last one between the gradient and this, if any.
    double factors = 0;                ///< The sum of the numbers that have scaled the gradient.
    bool is_random = false;
    bool is_draw = false;  ///< Whether it holds the random numbers themselves.
  };

  bool has_used_gradient = false;  ///< Whether any operator has, since the last `forget_gradients`.
  bool has_read_draw = false;      ///< Whether the program has read random numbers while training.

  origin of(const c10::IValue& value) const {
    const auto found = origins_.find(storage_of(value));
    return found == origins_.end() ? origin{} : found->second.second;
  }

  /// Records that backward has added `term` to `gradient`.
  void accumulate(const torch::Tensor& gradient, const c10::IValue& term) {
    auto sum = of(gradient);
    const auto added = of(term);
    if (sum.nonlinear_operator.empty()) sum.nonlinear_operator = added.nonlinear_operator;
    sum.factors = std::max(sum.factors, added.factors);
    sum.is_gradient = true;
    set(gradient, sum);
  }

  /// `draws` says that the call has taken numbers which a restore would not repeat.
  void apply(const operator_tracer::call& call, bool draws) {
    std::vector<origin> operands;
    for (const auto& each : call.inputs) operands.push_back(of(each));
    const bool uses_gradient = std::ranges::any_of(operands, &origin::is_gradient);
    if (uses_gradient) has_used_gradient = true;
    if (is_one_of(call.name, {"item", "_local_scalar_dense", "is_nonzero"})) {
      has_read_gradient_ |= uses_gradient;
      has_read_draw |= operands[0].is_draw && at::GradMode::is_enabled();
    }
    auto result = uses_gradient ? gradient_after(call, operands) : origin{};
    result.is_random = draws || std::ranges::any_of(operands, &origin::is_random);
    result.is_draw = draws;
    for (const auto& output : call.outputs) {
      const bool is_view = std::ranges::count(call.inputs, storage_of(output), storage_of) > 0;
      if (call.writes || !is_view) set(output, result);
    }
  }

  /// Call it at a sum, after which a loop may do anything with the gradients.
  void forget_gradients() {
    std::erase_if(origins_, [](const auto& each) {
      return each.second.first.expired() || !each.second.second.is_random;
    });
    for (auto& each : origins_) each.second.second.is_gradient = false;
    has_used_gradient = has_read_gradient_ = false;
  }

 private:
  static bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  }

  static const c10::StorageImpl* storage_of(const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().has_storage()) return nullptr;
    return value.toTensor().storage().unsafeGetStorageImpl();
  }

  void set(const c10::IValue& value, const origin& from) {
    const auto* storage = storage_of(value);
    if (storage == nullptr) return;
    origins_.erase(storage);
    if (!from.is_gradient && !from.is_random) return;
    origins_.try_emplace(storage, value.toTensor().storage().getWeakStorageImpl(), from);
  }

  /// Whether a call gathers gradients in the program's own tensor, as after it has clipped each
  /// sample's. The ranks' totals then add up, whatever was done to their terms.
  static bool gathers(const operator_tracer::call& call, const std::vector<origin>& operands) {
    if (!is_one_of(call.name, {"add", "stack"}) || call.inputs[0].toTensor().dim() == 0) {
      return false;
    }
    const auto& total = operands[0];
    return operands[1].is_gradient && (!total.is_gradient || !total.nonlinear_operator.empty());
  }

  /// The result of a call that has a gradient among its operands.
  origin gradient_after(const operator_tracer::call& call,
                        const std::vector<origin>& operands) const {
    const auto name = call.name;
    // A test for overflow gives the same answer on some rank as on the sum.
    if (name.ends_with("_like") || name.starts_with("new_") ||
        is_one_of(name, {"isfinite", "isnan", "isinf"}) || gathers(call, operands)) {
      return {};
    }
    if (name == "zero") return {.is_gradient = true};
    if (name == "copy") return operands[1];
    const auto first = std::ranges::find_if(operands, &origin::is_gradient);
    const auto count = std::ranges::count_if(operands, &origin::is_gradient);
    auto result = *first;
    bool is_linear = std::ranges::all_of(operands, [](const origin& each) {
      return !each.is_gradient || each.nonlinear_operator.empty();
    });
    if (is_one_of(name, {"mul", "div"})) {
      const auto factor = number_in(call.inputs[first == operands.begin() ? 1 : 0]);
      result.factors += factor.value_or(0);
      // A factor of one, after a look at the gradient, is that of a clip below its limit.
      is_linear = is_linear && count == 1 && !(has_read_gradient_ && factor == 1.0);
    } else if (is_one_of(name, {"add", "sub"})) {
      is_linear = is_linear && count == 2;
    } else if (!is_one_of(name, {"cat", "stack", "flatten_dense_tensors"})) {
      is_linear =
          is_linear && count == 1 &&
          is_one_of(name, {"clone",  "contiguous", "detach",    "fill",         "flatten",
                           "index",  "index_fill", "index_put", "index_select", "masked_fill",
                           "matmul", "mean",       "mm",        "neg",          "reshape",
                           "sum",    "to",         "tril",      "triu",         "where"});
    }
    if (!is_linear) result.nonlinear_operator = name;
    return result;
  }

  static std::optional<double> number_in(const c10::IValue& value) {
    if (value.isScalar()) return value.toScalar().toDouble();
    if (!value.isTensor() || value.toTensor().numel() != 1) return std::nullopt;
    return value.toTensor().item<double>();
  }

  /// The weak pointer keeps another storage from getting the address.
  std::map<const c10::StorageImpl*, std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, origin>>
      origins_;
  bool has_read_gradient_ = false;
};

}  // namespace stint::detail
