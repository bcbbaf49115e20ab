#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/types.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

// Recognises two mistakes in a training loop: averaging the loss over a rank's share of the batch,
// and stepping an optimizer that the replica was not given.
namespace stint::detail {

/// The reduction of an autograd node that is one of the `Losses`.
template <class... Losses>
std::int64_t reduction_among(const torch::autograd::Node* node) {
  std::int64_t found = at::Reduction::None;
  const auto take = [&](const auto* loss) {
    if (loss != nullptr) found = loss->reduction;
  };
  (take(dynamic_cast<const Losses*>(node)), ...);
  return found;
}

/// Finds, in the autograd graphs of a step's losses, the terms that average over this rank's share.
struct share_means {
  /// A mean that cannot have been scaled for the number of ranks.
  bool is_certain = false;
  /// That, or a term that a right loop has only by a coincidence of this number of ranks: a mean
  /// that is divided by as many micro-batches as a multiple of the ranks, or a sum that is divided
  /// by its own number of samples.
  bool is_likely = false;

  int micro_batches = 0;
  int ranks = 1;

  /// `factor` is what the loss multiplies the result of `node` by.
  void search(const torch::autograd::Node* node, double factor = 1) {
    namespace ops = torch::autograd::generated;
    const auto* quotient = dynamic_cast<const ops::DivBackward1*>(node);
    const auto* product = dynamic_cast<const ops::MulBackward1*>(node);
    if (quotient != nullptr) factor /= quotient->other.toDouble();
    if (product != nullptr) factor *= product->other.toDouble();
    if (quotient != nullptr || product != nullptr ||
        dynamic_cast<const ops::AddBackward0*>(node) != nullptr) {
      for (const auto& each : node->next_edges()) search(each.function.get(), factor);
      return;
    }
    const auto divides_by = [&](std::int64_t count) {
      return std::abs(factor * static_cast<double>(count) - 1) < 1e-6;
    };
    const auto reduction = reduction_of(node);
    if (reduction == at::Reduction::Mean) {
      is_certain |= divides_by(1) || (divides_by(micro_batches) && micro_batches % ranks != 0);
      is_likely |= divides_by(micro_batches) || (is_certain && ranks > 1);
    }
    if (reduction != at::Reduction::Sum || !node->next_edge(0).is_valid()) return;
    const auto& [input, index] = node->next_edge(0);
    const auto shape = input->input_metadata(index).shape_as_dim_vector();
    const auto samples = shape.empty() ? 1 : shape[0].expect_int();
    if (samples == 1) return;
    is_likely |=
        divides_by(samples) || (divides_by(samples * micro_batches) && micro_batches != ranks);
  }

 private:
  static std::int64_t reduction_of(const torch::autograd::Node* node) {
    namespace ops = torch::autograd::generated;
    if (dynamic_cast<const ops::MeanBackward0*>(node) != nullptr) return at::Reduction::Mean;
    if (dynamic_cast<const ops::SumBackward0*>(node) != nullptr) return at::Reduction::Sum;
    return reduction_among<ops::NllLossBackward0, ops::NllLoss2DBackward0, ops::MseLossBackward0,
                           ops::BinaryCrossEntropyBackward0,
                           ops::BinaryCrossEntropyWithLogitsBackward0, ops::HuberLossBackward0,
                           ops::SmoothL1LossBackward0, ops::SoftMarginLossBackward0,
                           ops::MultiMarginLossBackward0, ops::MultilabelMarginLossBackward0>(node);
  }
};

/// Detects an optimizer that the replica was not given, and whose moments a restore would lose. The
/// sign is an update that changes a tensor which has a gradient, but is in no known optimizer.
class unoptimized_tensors {
 public:
  void add(std::string description, const torch::Tensor& tensor) {
    entries_.emplace_back(std::move(description), tensor, torch::Tensor{});
  }

  /// Adds the leaves of the loss's autograd graph that are at none of the addresses in `seen`.
  void add_leaves_of(const torch::Tensor& loss, std::set<const void*> seen) {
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
