#pragma once

#include <ATen/record_function.h>
#include <torch/types.h>
#include <torch/utils.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/adapters/libtorch_tensors.hpp>
#include <stint/core/detail/hash.hpp>
#include <stint/core/state.hpp>

namespace stint::detail {

/// Sums a model's gradients over the ranks, in one bucket for each dtype, and leaves each `grad()`
/// as the plain loop would have it.
///
/// After a sum, all ranks hold the same gradient. Before a backward pass adds to that gradient, all
/// ranks but the first zero their copy, so that the next sum counts it once.
class gradient_buckets {
 public:
  explicit gradient_buckets(torch::Device device) : device_{device} {}
  gradient_buckets(const gradient_buckets&) = delete;
  gradient_buckets& operator=(const gradient_buckets&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): each hook is one that was registered.
  ~gradient_buckets() {
    for (const auto& each : entries_) each.parameter.remove_hook(each.hook);
  }

  void add(state& target, const std::string& name, const torch::Tensor& parameter,
           bool is_optimized) {
    auto& added = entries_.emplace_back(entry{name, parameter, is_optimized});
    added.hook = parameter.register_hook([this, &added](const torch::Tensor& /*gradient*/) {
      const at::DisableRecordFunctionGuard untraced;
      added.is_unsummed = true;
      backward_passes_ = std::max(backward_passes_, ++added.backward_passes);
      drop_duplicate(added);
    });
    target.add_small("stint.gradient_is_kept." + name, added.is_kept);
  }

  /// Allocates the buckets, after the last `add`.
  void allocate() {
    std::map<torch::ScalarType, std::int64_t> counts;
    for (const auto& each : entries_)
      counts[each.parameter.scalar_type()] += each.parameter.numel();
    for (const auto& [type, count] : counts) {
      auto rest = buckets_.emplace_back(torch::empty({count}, torch::dtype(type).device(device_)));
      for (auto& each : entries_) {
        if (each.parameter.scalar_type() != type) continue;
        // `zero_grad` refuses what autograd knows to be a view, and views share a version counter.
        each.sum =
            rest.slice(0, 0, each.parameter.numel()).view(each.parameter.sizes()).variable_data();
        rest = rest.slice(0, each.parameter.numel());
      }
    }
  }

  /// Returns the sum of the losses, and sums `extra` in place. A gradient that no rank has stays
  /// undefined.
  template <class Communicator, class Stream>
  double sum(const torch::Tensor& loss, std::span<double> extra, Communicator& group,
             Stream& stream) {
    const torch::NoGradGuard plain_arithmetic;
    std::vector<double> totals{0};  // The loss, and then how many ranks have each gradient.
    for (auto& each : entries_) totals.push_back(copy_to_bucket(each) ? 1 : 0);
    totals.insert(totals.end(), extra.begin(), extra.end());
    const auto on_host = torch::from_blob(totals.data(), {std::ssize(totals)}, torch::kDouble);
    totals_ = on_host.to(device_, torch::kDouble, /*non_blocking=*/false, /*copy=*/true);
    totals_[0].copy_(loss.reshape({}));
    for (const auto& each : buckets_) group.all_reduce(libtorch::view_of(each), stream);
    group.all_reduce(libtorch::view_of(totals_), stream);
    group.wait();
    on_host.copy_(totals_);
    for (std::size_t i = 1; auto& each : entries_) set_gradient(each, totals[i++] > 0);
    std::ranges::copy(std::span{totals}.last(extra.size()), extra.begin());
    has_summed_ = true;
    return totals[0];
  }

  /// A hash of this rank's gradients, if they tell of its data: not all zero, and finite.
  std::optional<std::uint64_t> digest() const {
    std::vector<double> norms;
    for (const auto& each : entries_) {
      const auto& gradient = each.parameter.grad();
      if (!gradient.defined()) continue;
      norms.push_back(gradient.to_dense().norm(2, {}, false, torch::kDouble).item<double>());
    }
    if (!std::isnormal(std::reduce(norms.begin(), norms.end()))) return std::nullopt;
    return hash_of(std::as_bytes(std::span{norms}));
  }

  bool has_summed_in_this_step() const { return has_summed_; }

  /// How many backward passes this rank has made in this step.
  int backward_passes() const { return backward_passes_; }

  void require_summed() const {
    const auto found = std::ranges::find_if(entries_, &entry::is_unsummed);
    if (found == entries_.end()) return;
    throw config_error{"the gradient of '" + found->name +
                       "' is this rank's alone; call sum_gradients after the step's last backward, "
                       "and before commit"};
  }

  /// Records in the state, after an update, which gradients the loop keeps as zeros.
  void capture() {
    const bool keeps_zeros = std::ranges::any_of(entries_, &entry::was_carried_over);
    for (auto& each : entries_) each.is_kept = keeps_zeros && each.parameter.grad().defined();
    begin_step();
    ++steps_;
  }

  /// Clears the gradients of a broken or skipped step, which no update has cleared.
  void restore(int rank) {
    for (auto& each : entries_) {
      if (each.is_kept) each.sum.zero_();
      set_gradient(each, each.is_kept);
    }
    begin_step();
    rank_ = rank;
    steps_ = 0;
  }

 private:
  struct entry {
    std::string name;
    torch::Tensor parameter;
    bool is_optimized;
    torch::Tensor sum{};  ///< The gradient's place in a bucket.
    unsigned hook = 0;
    int backward_passes = 0;
    bool is_replicated = false;     ///< Whether all ranks have the same gradient.
    bool is_unsummed = false;       ///< Whether backward has added to it since the last sum.
    bool was_carried_over = false;  ///< Whether this step began with the last step's tensor.
    bool was_uncleared = false;     ///< Whether that tensor was not zero.
    /// `zero_grad(false)` keeps zeros, on which an optimizer acts, so a restore brings them back.
    bool is_kept = false;
  };

  /// How many steps look for uncleared gradients. Looking waits for the device.
  static constexpr int checked_steps = 4;

  /// Leaves a summed gradient on the first rank alone, and records whether the loop cleared it.
  void drop_duplicate(entry& each) const {
    const auto& gradient = each.parameter.grad();
    if (!std::exchange(each.is_replicated, false) || !gradient.defined()) return;
    const torch::NoGradGuard plain_arithmetic;
    if (!has_summed_ && each.is_optimized) {
      each.was_carried_over = true;
      each.was_uncleared = steps_ < checked_steps && gradient.any().item<bool>();
    }
    if (rank_ != 0) gradient.zero_();
  }

  /// Returns whether this rank has the gradient.
  bool copy_to_bucket(entry& each) const {
    const auto& gradient = each.parameter.grad();
    if (!gradient.has_storage() || gradient.data_ptr() != each.sum.data_ptr()) {
      each.was_carried_over = each.was_carried_over && has_summed_;
      gradient.defined() ? each.sum.copy_(gradient.to_dense()) : each.sum.zero_();
      return gradient.defined();
    }
    drop_duplicate(each);
    if (!each.was_uncleared) return true;
    throw config_error{"the gradient of '" + each.name +
                       "' accumulates across commits, where a restore would lose it; call "
                       "zero_grad in every step, and put all micro-batches before one commit"};
  }

  static void set_gradient(entry& each, bool is_defined) {
    each.parameter.mutable_grad() = is_defined ? each.sum : torch::Tensor{};
    each.is_replicated = true;
    each.is_unsummed = each.was_uncleared = false;
  }

  void begin_step() {
    for (auto& each : entries_) {
      each.was_carried_over = false;
      each.backward_passes = 0;
    }
    backward_passes_ = 0;
    has_summed_ = false;
  }

  torch::Device device_;
  std::deque<entry> entries_;  ///< The state and the hooks point into it.
  std::vector<torch::Tensor> buckets_;
  torch::Tensor totals_;  ///< A member, since a failed collective may still use it.
  int backward_passes_ = 0;
  bool has_summed_ = false;
  int rank_ = 0;
  std::int64_t steps_ = 0;  ///< Since the last `restore`.
};

}  // namespace stint::detail
