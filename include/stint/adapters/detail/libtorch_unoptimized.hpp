#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/types.h>

#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/core/state.hpp>

namespace stint::detail {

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
