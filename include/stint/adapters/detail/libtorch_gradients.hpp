#pragma once

#include <torch/types.h>
#include <torch/utils.h>

#include <algorithm>
#include <cmath>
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
/// After a sum, all ranks hold the same gradient. If backward adds to that, all but the first rank
/// drop their copy beforehand, so the next sum counts it once.
class gradient_sums {
 public:
  explicit gradient_sums(torch::Device device) : device_{device} {}
  gradient_sums(const gradient_sums&) = delete;
  gradient_sums& operator=(const gradient_sums&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): each hook is one that was registered.
  ~gradient_sums() {
    for (const auto& each : entries_) each.parameter.remove_hook(each.hook);
  }

  void add(state& whole, const std::string& name, const torch::Tensor& parameter,
           bool is_optimized) {
    auto& added = entries_.emplace_back(entry{name, parameter, is_optimized});
    added.hook = parameter.register_hook([this, &added](const torch::Tensor& /*gradient*/) {
      added.is_unsummed = true;
      make_local(added);
    });
    whole.add_small("stint.gradient_is_kept." + name, added.is_kept);
  }

  /// After the last `add`.
  void allocate() {
    std::map<torch::ScalarType, std::int64_t> counts;
    for (const auto& each : entries_)
      counts[each.parameter.scalar_type()] += each.parameter.numel();
    for (const auto& [type, count] : counts) {
      auto rest = buckets_.emplace_back(torch::empty({count}, torch::dtype(type).device(device_)));
      for (auto& each : entries_) {
        if (each.parameter.scalar_type() != type) continue;
        // `zero_grad` refuses what autograd knows to be a view.
        each.sum = rest.slice(0, 0, each.parameter.numel()).view(each.parameter.sizes()).detach();
        rest = rest.slice(0, each.parameter.numel());
      }
    }
    totals_ =
        torch::empty({1 + std::ssize(entries_)}, torch::dtype(torch::kDouble).device(device_));
  }

  /// Gives the sum of the losses. A gradient that no rank has stays undefined.
  template <class Communicator, class Stream>
  double sum(const torch::Tensor& loss, Communicator& group, Stream& stream) {
    const torch::NoGradGuard plain_arithmetic;
    std::vector<double> totals{0};  // The loss, and then how many ranks have each gradient.
    for (auto& each : entries_) totals.push_back(put_in_bucket(each) ? 1 : 0);
    const auto on_host = torch::from_blob(totals.data(), totals_.sizes(), torch::kDouble);
    totals_.copy_(on_host);
    totals_[0].copy_(loss.reshape({}));
    for (const auto& each : buckets_) group.all_reduce(libtorch::view_of(each), stream);
    group.all_reduce(libtorch::view_of(totals_), stream);
    group.wait();
    on_host.copy_(totals_);
    for (std::size_t i = 1; auto& each : entries_) hand_over(each, totals[i++] > 0);
    has_summed_ = true;
    return totals[0];
  }

  /// Of this rank's gradients. Nothing if they say nothing about its data: if they are all zero, or
  /// not finite.
  std::optional<std::uint64_t> digest() const {
    std::vector<double> norms;
    for (const auto& each : entries_) {
      const auto& gradient = each.parameter.grad();
      if (gradient.defined())
        norms.push_back(gradient.to_dense().norm(2, {}, false, torch::kDouble).item<double>());
    }
    if (!std::isnormal(std::reduce(norms.begin(), norms.end()))) return std::nullopt;
    return hash_of(std::as_bytes(std::span{norms}));
  }

  bool has_summed_in_this_step() const { return has_summed_; }

  void require_summed() const {
    const auto found = std::ranges::find_if(entries_, &entry::is_unsummed);
    if (found == entries_.end()) return;
    throw config_error{"the gradient of '" + found->name +
                       "' is this rank's alone; call sum_gradients after the step's last backward, "
                       "and before commit"};
  }

  /// After an update.
  void note() {
    const bool keeps_zeros = std::ranges::any_of(entries_, &entry::was_inherited);
    for (auto& each : entries_) each.is_kept = keeps_zeros && each.parameter.grad().defined();
    begin_step();
    ++steps_;
  }

  /// After a restore or a skipped step, whose gradients an update has not cleared.
  void recall(int rank) {
    for (auto& each : entries_) {
      if (each.is_kept) each.sum.zero_();
      hand_over(each, each.is_kept);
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
    torch::Tensor sum{};  ///< A part of a bucket.
    unsigned hook = 0;
    bool is_replicated = false;  ///< Whether all ranks have the same gradient.
    bool is_unsummed = false;    ///< Whether backward has reached it since the last sum.
    bool was_inherited = false;  ///< Whether this step began with the last one's tensor.
    bool was_uncleared = false;  ///< Whether that was not zero.
    /// `zero_grad(false)` keeps zeros, on which an optimizer acts, so a restore brings them back.
    bool is_kept = false;
  };

  /// Looking for uncleared gradients waits for the device, and a loop shows its habit at once.
  static constexpr int checked_steps = 4;

  void make_local(entry& each) const {
    const auto& gradient = each.parameter.grad();
    if (!std::exchange(each.is_replicated, false) || !gradient.defined()) return;
    const torch::NoGradGuard plain_arithmetic;
    if (!has_summed_ && each.is_optimized) {
      each.was_inherited = true;
      each.was_uncleared = steps_ < checked_steps && gradient.any().item<bool>();
    }
    if (rank_ != 0) gradient.zero_();
  }

  /// Whether this rank has the gradient.
  bool put_in_bucket(entry& each) const {
    const auto& gradient = each.parameter.grad();
    if (!gradient.has_storage() || gradient.data_ptr() != each.sum.data_ptr()) {
      each.was_inherited = each.was_inherited && has_summed_;
      gradient.defined() ? each.sum.copy_(gradient.to_dense()) : each.sum.zero_();
      return gradient.defined();
    }
    make_local(each);
    if (!each.was_uncleared) return true;
    throw config_error{"the gradient of '" + each.name +
                       "' accumulates across commits, where a restore would lose it; call "
                       "zero_grad in every step, and put all micro-batches before one commit"};
  }

  static void hand_over(entry& each, bool is_defined) {
    each.parameter.mutable_grad() = is_defined ? each.sum : torch::Tensor{};
    each.is_replicated = true;
    each.is_unsummed = each.was_uncleared = false;
  }

  void begin_step() {
    for (auto& each : entries_) each.was_inherited = false;
    has_summed_ = false;
  }

  torch::Device device_;
  std::deque<entry> entries_;  ///< The state and the hooks point into it.
  std::vector<torch::Tensor> buckets_;
  torch::Tensor totals_;
  bool has_summed_ = false;
  int rank_ = 0;
  std::int64_t steps_ = 0;  ///< Since the last `recall`.
};

}  // namespace stint::detail
