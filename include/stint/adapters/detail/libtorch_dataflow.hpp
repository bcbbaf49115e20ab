#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/adapters/detail/libtorch_tracer.hpp>

namespace stint::detail {

/// Follows values through a step's operators: gradients that await their sum over the ranks, and
/// what a restore would lose, which is random numbers and the results of earlier weights.
///
/// A loop may apply `f` to a gradient before the sum if f(a) + f(b) = f(a + b). Values cannot show
/// that, since clipping changes nothing below its limit, and version counters miss what is written
/// through `data()`. So the operators decide, and their results are recorded for each storage.
class dataflow {
 public:
  /// How a value comes from a gradient that awaits its sum.
  struct gradient_path {
    bool exists = false;
    std::string nonlinear_operator{};  ///< The last one on the path, if any.
    double factors = 0;                ///< The sum of the numbers that have scaled the gradient.
  };

  /// What a storage's contents were computed from.
  struct origin {
    gradient_path gradient{};
    bool uses_weights = false;
    std::optional<c10::DimVector> stale_shape{};  ///< Of a source that earlier weights gave.
    bool is_random = false;
    bool is_draw = false;  ///< Whether it holds the random numbers themselves.
  };

  bool has_used_gradient = false;  ///< Whether any operator has, since the last `forget_gradients`.
  bool has_read_draw = false;      ///< Whether the program has read random numbers while training.

  dataflow() = default;

  /// `restored` has the addresses of the tensors that a restore brings back.
  explicit dataflow(std::set<const void*> restored) : restored_{std::move(restored)} {}

  origin of(const c10::IValue& value) const {
    const auto found = records_.find(storage_of(value));
    return found == records_.end() ? origin{} : found->second.from;
  }

  void add_weights(const torch::Tensor& parameter) {
    auto from = of(parameter);
    from.uses_weights = true;
    set(parameter, from);
  }

  /// Call it before an update, after which nothing can compute the present weights' results again.
  void mark_stale() {
    for (auto& [storage, each] : records_) {
      if (each.storage.expired() || !each.from.uses_weights || is_restored(storage)) continue;
      each.from.stale_shape = each.shape;
    }
  }

  /// Records that backward has added `term` to `gradient`.
  void accumulate(const torch::Tensor& gradient, const c10::IValue& term) {
    auto sum = of(gradient);
    auto& [exists, nonlinear_operator, factors] = sum.gradient;
    const auto added = of(term).gradient;
    exists = true;
    if (nonlinear_operator.empty()) nonlinear_operator = added.nonlinear_operator;
    factors = std::max(factors, added.factors);
    set(gradient, sum);
  }

  /// `draws` says that the call has taken numbers which a restore would not repeat.
  void apply(const operator_tracer::call& call, bool draws) {
    origin result{.is_random = draws, .is_draw = draws};
    std::vector<gradient_path> paths;
    for (std::size_t i = 0; i < call.inputs.size(); ++i) {
      const auto operand = of(call.inputs[i]);
      const bool is_read = reads_input(call, i);
      paths.push_back(is_read || i == 0 ? operand.gradient : gradient_path{});
      if (!is_read) continue;
      result.uses_weights |= operand.uses_weights;
      result.is_random |= operand.is_random;
      if (operand.stale_shape) result.stale_shape = operand.stale_shape;
    }
    const bool uses_gradient = std::ranges::any_of(paths, &gradient_path::exists);
    has_used_gradient |= uses_gradient;
    if (uses_gradient) result.gradient = path_after(call, paths);
    if (is_one_of(call.name, {"item", "_local_scalar_dense", "is_nonzero"})) {
      has_read_gradient_ |= uses_gradient;
      has_read_draw |= of(call.inputs[0]).is_draw && at::GradMode::is_enabled();
    }
    // The program can rebuild what it copies to the state.
    if (call.name == "copy" && is_restored(storage_of(call.inputs[0])) &&
        !is_restored(storage_of(call.inputs[1]))) {
      records_.erase(storage_of(call.inputs[1]));
    }
    for (const auto& output : call.outputs) {
      const bool is_view = std::ranges::count(call.inputs, storage_of(output), storage_of) > 0;
      if (call.is_in_place || call.has_out || !is_view) set(output, result);
    }
  }

  /// Call it at a sum, after which a loop may do anything with the gradients.
  void forget_gradients() {
    for (auto& [storage, each] : records_) each.from.gradient = {};
    has_used_gradient = has_read_gradient_ = false;
  }

 private:
  struct record {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< Keeps another from getting its address.
    c10::DimVector shape;
    origin from;
  };

  static bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  }

  static const c10::StorageImpl* storage_of(const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().has_storage()) return nullptr;
    return value.toTensor().storage().unsafeGetStorageImpl();
  }

  static bool takes_shape(std::string_view name) {
    return name.ends_with("_like") || name.starts_with("new_");
  }

  /// Whether a call's result depends on the values of an input, and not only on its shape or type.
  static bool reads_input(const operator_tracer::call& call, std::size_t index) {
    if (call.has_out && index + 1 == call.inputs.size()) return false;
    if (call.name == "to" || call.name.ends_with("_as")) return index == 0;
    const bool overwrites =
        call.is_in_place &&
        is_one_of(call.name, {"bernoulli", "copy", "fill", "index_copy", "index_put", "normal",
                              "random", "scatter", "uniform", "zero"});
    return index > 0 || !(overwrites || takes_shape(call.name));
  }

  bool is_restored(const c10::StorageImpl* storage) const {
    if (storage == nullptr) return false;
    const auto* start = static_cast<const std::byte*>(storage->data());
    return restored_.lower_bound(start) != restored_.lower_bound(start + storage->nbytes());
  }

  void set(const c10::IValue& value, origin from) {
    const auto* storage = storage_of(value);
    if (storage == nullptr) return;
    records_.erase(storage);
    if (!from.gradient.exists && !from.is_random && !from.uses_weights) return;
    if (is_restored(storage)) from.stale_shape.reset();
    if (records_.size() > 2 * live_records_) {
      std::erase_if(records_, [](const auto& each) { return each.second.storage.expired(); });
      live_records_ = records_.size();
    }
    const auto& tensor = value.toTensor();
    records_.emplace(storage, record{tensor.storage().getWeakStorageImpl(),
                                     c10::DimVector{tensor.sizes()}, std::move(from)});
  }

  /// Whether a call gathers gradients in the program's own tensor, as after it has clipped each
  /// sample's. The ranks' totals then add up, whatever was done to their terms.
  static bool gathers(const operator_tracer::call& call,
                      const std::vector<gradient_path>& operands) {
    if (!is_one_of(call.name, {"add", "stack"}) || call.inputs[0].toTensor().dim() == 0) {
      return false;
    }
    const auto& total = operands[0];
    return operands[1].exists && (!total.exists || !total.nonlinear_operator.empty());
  }

  /// The result of a call that has a gradient among its operands.
  gradient_path path_after(const operator_tracer::call& call,
                           const std::vector<gradient_path>& operands) const {
    const auto name = call.name;
    // A test for overflow gives the same answer on some rank as on the sum.
    if (takes_shape(name) || is_one_of(name, {"isfinite", "isnan", "isinf"}) ||
        gathers(call, operands)) {
      return {};
    }
    if (name == "zero") return {.exists = true};
    if (name == "copy") return operands[1];
    const auto first = std::ranges::find_if(operands, &gradient_path::exists);
    const auto count = std::ranges::count_if(operands, &gradient_path::exists);
    auto result = *first;
    bool is_linear =
        std::ranges::all_of(operands, std::ranges::empty, &gradient_path::nonlinear_operator);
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
          is_one_of(name,
                    {"clone",      "contiguous", "detach",       "fill",        "flatten", "index",
                     "index_fill", "index_put",  "index_select", "masked_fill", "matmul",  "mean",
                     "mm",         "neg",        "reshape",      "sum",         "to",      "tril",
                     "triu",       "type_as",    "where"});
    }
    if (!is_linear) result.nonlinear_operator = name;
    return result;
  }

  static std::optional<double> number_in(const c10::IValue& value) {
    if (value.isScalar()) return value.toScalar().toDouble();
    if (!value.isTensor() || value.toTensor().numel() != 1) return std::nullopt;
    return value.toTensor().item<double>();
  }

  std::set<const void*> restored_;
  std::map<const c10::StorageImpl*, record> records_;
  std::size_t live_records_ = 0;  ///< When those of freed storages were last removed.
  bool has_read_gradient_ = false;
};

}  // namespace stint::detail
