#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/types.h>

#include <algorithm>
#include <set>
#include <vector>

// What autograd's graph tells about a loss.
namespace stint::detail {

/// The tensors that get a gradient from `loss`.
inline std::vector<torch::Tensor> leaves_of(const torch::Tensor& loss) {
  std::vector<torch::Tensor> leaves;
  std::set<const torch::autograd::Node*> seen;
  std::vector<const torch::autograd::Node*> pending{loss.grad_fn().get()};
  while (!pending.empty()) {
    const auto* node = pending.back();
    pending.pop_back();
    if (node == nullptr || !seen.insert(node).second) continue;
    for (const auto& each : node->next_edges()) pending.push_back(each.function.get());
    if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node)) {
      leaves.push_back(leaf->variable);
    }
  }
  return leaves;
}

template <class... Losses>
bool reduces_by_mean(const torch::autograd::Node* node) {
  const auto is_mean = [](const auto* loss) {
    return loss != nullptr && loss->reduction == at::Reduction::Mean;
  };
  return (is_mean(dynamic_cast<const Losses*>(node)) || ...);
}

/// Whether the result of `node` is a mean, or has one as a term, that nothing has scaled since.
inline bool has_unscaled_mean(const torch::autograd::Node* node) {
  namespace ops = torch::autograd::generated;
  if (dynamic_cast<const ops::AddBackward0*>(node) != nullptr) {
    return std::ranges::any_of(node->next_edges(), [](const auto& each) {
      return has_unscaled_mean(each.function.get());
    });
  }
  return dynamic_cast<const ops::MeanBackward0*>(node) != nullptr ||
         reduces_by_mean<ops::NllLossBackward0, ops::NllLoss2DBackward0, ops::MseLossBackward0,
                         ops::BinaryCrossEntropyBackward0,
                         ops::BinaryCrossEntropyWithLogitsBackward0, ops::HuberLossBackward0,
                         ops::SmoothL1LossBackward0, ops::SoftMarginLossBackward0,
                         ops::MultiMarginLossBackward0, ops::MultilabelMarginLossBackward0>(node);
}

}  // namespace stint::detail
