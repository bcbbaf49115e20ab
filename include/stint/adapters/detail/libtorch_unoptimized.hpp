#pragma once

#include <torch/types.h>

#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/adapters/detail/libtorch_loss.hpp>
#include <stint/core/state.hpp>

namespace stint::detail {

/// Tensors that get a gradient, but that none of a replica's optimizers has. If an update changes
/// one, another optimizer is at work, whose moments a restore would lose.
class unoptimized_tensors {
 public:
  void add(std::string description, const torch::Tensor& tensor) {
    entries_.push_back({std::move(description), tensor});
  }

  /// Adds the leaves of the loss's graph that are not in the state.
  void add_sources_of(const torch::Tensor& loss, const state& whole) {
    std::set<const void*> known;
    for (const auto& each : state_access::of(whole).blocks) known.insert(each.data);
    for (const auto& each : leaves_of(loss)) {
      if (!each.has_storage() || known.contains(each.data_ptr())) continue;
      add("a tensor of shape " + c10::str(each.sizes()) + " that the model has not registered",
          each);
    }
  }

  /// Before an update. An optimizer leaves a tensor without a gradient alone.
  void note() {
    for (auto& each : entries_) {
      each.checksum = each.tensor.grad().defined() ? checksum_of(each.tensor) : torch::Tensor{};
    }
  }

  /// After the update: the description of a tensor that it has changed.
  std::optional<std::string> find_changed() const {
    for (const auto& each : entries_) {
      if (each.checksum.defined() && !each.checksum.equal(checksum_of(each.tensor)))
        return each.description;
    }
    return std::nullopt;
  }

 private:
  struct entry {
    std::string description;
    torch::Tensor tensor;
    torch::Tensor checksum{};
  };

  /// The version counter will not do: SGD writes past it, through `data()`.
  static torch::Tensor checksum_of(const torch::Tensor& tensor) {
    return tensor.detach().abs().norm(2, {}, false, torch::kDouble).nan_to_num();
  }

  std::vector<entry> entries_;
};

}  // namespace stint::detail
