#pragma once

#include <ATen/record_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/types.h>

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/core/state.hpp>

// Recognises three mistakes in a training loop. After averaging the loss over a rank's share of the
// batch, or clipping a rank's own gradients, the ranks' gradients do not add up to the plain
// loop's. The third is stepping an optimizer that the replica was not given.
namespace stint::detail {

/// Whether an autograd node is one of the `Losses`, with `Reduction::Mean`.
template <class... Losses>
bool reduces_by_mean(const torch::autograd::Node* node) {
  const auto is_mean = [](const auto* loss) {
    return loss != nullptr && loss->reduction == at::Reduction::Mean;
  };
  return (is_mean(dynamic_cast<const Losses*>(node)) || ...);
}

/// Whether the result of `node` has a term that is a mean, divided by `divisor` and nothing else.
inline bool has_mean_term(const torch::autograd::Node* node, double divisor) {
  namespace ops = torch::autograd::generated;
  const auto* quotient = dynamic_cast<const ops::DivBackward1*>(node);
  if (quotient != nullptr || dynamic_cast<const ops::AddBackward0*>(node) != nullptr) {
    if (quotient != nullptr) divisor /= quotient->other.toDouble();
    return std::ranges::any_of(node->next_edges(), [&](const auto& each) {
      return has_mean_term(each.function.get(), divisor);
    });
  }
  if (divisor != 1) return false;
  return dynamic_cast<const ops::MeanBackward0*>(node) != nullptr ||
         reduces_by_mean<ops::NllLossBackward0, ops::NllLoss2DBackward0, ops::MseLossBackward0,
                         ops::BinaryCrossEntropyBackward0,
                         ops::BinaryCrossEntropyWithLogitsBackward0, ops::HuberLossBackward0,
                         ops::SmoothL1LossBackward0, ops::SoftMarginLossBackward0,
                         ops::MultiMarginLossBackward0, ops::MultilabelMarginLossBackward0>(node);
}

/// Whether `loss` is a mean that is unscaled, or divided only by the number of micro-batches. If
/// that number is a multiple of `ranks`, the program may have meant to divide by the ranks.
inline bool is_mean_of_share(const torch::Tensor& loss, int micro_batches, int ranks) {
  return has_mean_term(loss.grad_fn().get(), 1) ||
         (micro_batches % ranks != 0 && has_mean_term(loss.grad_fn().get(), micro_batches));
}

/// Reports this thread's calls of `clip_grad_value_`, with each tensor, and of `clip_grad_norm_`,
/// with the first tensor.
///
/// Neither function changes a value below the limit, or a version counter, so the observer follows
/// ATen's operators as the profiler does. It has only their names and outputs to go by:
/// `RecordFunction::inputs` fails an assertion unless the program and LibTorch agree on NDEBUG.
class clip_observer {
 public:
  using handler = std::function<void(const torch::Tensor& clipped)>;

  explicit clip_observer(const handler& on_clip) : handler_{std::make_shared<handler>(on_clip)} {
    thread_handler = handler_;
  }
  clip_observer(const clip_observer&) = delete;
  clip_observer& operator=(const clip_observer&) = delete;
  ~clip_observer() { at::removeCallback(callback_); }

 private:
  /// The operators of `gradient.mul_(clamp(limit / (norm + epsilon)))`, in `clip_grad_norm_`.
  static constexpr std::array<std::string_view, 6> norm_clip{
      "aten::add", "aten::empty_like", "aten::fill_", "aten::div_", "aten::clamp", "aten::mul_"};

  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& /*call*/) {
    ++depth;
    return nullptr;
  }

  static void leave(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    if (--depth > 0) return;  // Another operator has made this call.
    const std::string_view name = call.name();
    if (matched == norm_clip.size() || name != norm_clip[matched]) matched = 0;
    if (name == norm_clip[matched]) ++matched;
    if (call.outputs().empty() || (matched < norm_clip.size() && name != "aten::clamp_")) return;
    if (const auto on_clip = thread_handler.lock()) (*on_clip)(call.outputs()[0].toTensor());
  }

  static inline thread_local std::weak_ptr<handler> thread_handler;
  static inline thread_local int depth = 0;
  static inline thread_local std::size_t matched = 0;  ///< How much of `norm_clip` has just run.
  std::shared_ptr<handler> handler_;
  at::CallbackHandle callback_ =
      at::addThreadLocalCallback(at::RecordFunctionCallback{enter, leave}.needsOutputs(true).scopes(
          {at::RecordScope::FUNCTION}));
};

/// Detects an optimizer that the replica was not given, and whose moments a restore would lose. The
/// sign is an update that changes a tensor which has a gradient, but is in no known optimizer.
class unoptimized_tensors {
 public:
  void add(std::string description, const torch::Tensor& tensor) {
    entries_.emplace_back(std::move(description), tensor, torch::Tensor{});
  }

  /// Adds the leaves of the loss's autograd graph that are not in the state.
  void add_leaves_of(const torch::Tensor& loss, const state& known) {
    std::set<const void*> seen;  // Holds the graph's nodes and the state's addresses alike.
    for (const auto& each : state_access::of(known).blocks) seen.insert(each.data);
    for (std::vector pending{loss.grad_fn().get()}; !pending.empty();) {
      const auto* node = pending.back();
      pending.pop_back();
      if (node == nullptr || !seen.insert(node).second) continue;
      for (const auto& each : node->next_edges()) pending.push_back(each.function.get());
      const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
      if (leaf == nullptr || !leaf->variable.has_storage()) continue;
      if (seen.contains(leaf->variable.data_ptr())) continue;
      add(c10::str("a tensor of shape ", leaf->variable.sizes(),
                   " that the model has not registered"),
          leaf->variable);
    }
  }

  /// Takes checksums before an update. An optimizer leaves a tensor without a gradient alone.
  void capture() {
    for (auto& [description, tensor, checksum] : entries_) {
      checksum = tensor.grad().defined() ? checksum_of(tensor) : torch::Tensor{};
    }
  }

  /// Describes a tensor that has changed since `capture`, if there is one.
  std::optional<std::string> find_changed() const {
    for (const auto& [description, tensor, checksum] : entries_) {
      if (checksum.defined() && !checksum.equal(checksum_of(tensor))) return description;
    }
    return std::nullopt;
  }

 private:
  /// Used instead of the version counter, which misses SGD's writes through `data()`.
  static torch::Tensor checksum_of(const torch::Tensor& tensor) {
    return tensor.detach().abs().norm(2, {}, false, torch::kDouble).nan_to_num();
  }

  std::vector<std::tuple<std::string, torch::Tensor, torch::Tensor>> entries_;
};

}  // namespace stint::detail
