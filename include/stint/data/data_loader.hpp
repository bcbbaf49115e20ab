#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <stint/data/detail/mixed_order.hpp>
#include <stint/data/sampler.hpp>
#include <stint/data/token_dataset.hpp>

namespace stint {

/// Gives a training loop its batches: a data set's samples in a `sampler`'s order. It reads the
/// next batches while the model computes. Its only state is the cursor: a prefetched batch is used
/// only if the cursor, the batch size and the rank still ask for it. One thread uses it at a time.
class data_loader {
 public:
  data_loader(token_dataset data, std::uint64_t seed, int batches_ahead = 2)
      : data_{std::move(data)}, order_{data_.samples(), seed}, seed_{seed}, depth_{batches_ahead} {
    if (depth_ < 0) {
      throw config_error{"a loader cannot read " + std::to_string(depth_) + " batches ahead"};
    }
  }

  /// Draws from each of the data set's keys as often as its weight says, and not by its size.
  data_loader(token_dataset data, const mixture& phases, std::uint64_t seed, int batches_ahead = 2)
      : data_loader{std::move(data), seed, batches_ahead} {
    const auto mixed = std::make_shared<detail::mixed_order>(data_.first_samples_, phases, seed);
    order_.sample_at_ = [mixed](std::uint64_t place) { return (*mixed)(place); };
    weights_ = mixed->identity();
  }

  data_loader(const data_loader&) = delete;
  data_loader& operator=(const data_loader&) = delete;

  /// Makes the cursor part of `whole`, so that it is saved, and rolled back when a step fails.
  /// The job then also counts the time in `next` as a wait for data, and refuses a resume with
  /// other data or another seed. To tell, this reads excerpts, and throws as `next` does.
  void add_to(state& whole, const std::string& name = "data.cursor") {
    fingerprint order{{"tokens", data_.identity_with_excerpts()}};
    if (!weights_.empty()) order["weights"] = weights_;
    order_.add_to(whole, name, std::move(order));
    waited_ = detail::state_access::of(whole).data_wait;
  }

  /// This rank's share of the next global batch. Shares may differ in size and may be empty, so
  /// divide the loss by `batch`, not by the share. It blocks until the tokens are read. If it
  /// throws, as `token_dataset::read` does, the cursor has not moved.
  token_batch next(std::int64_t batch, position rank) {
    if (batch < 1 || rank.count < 1 || rank.index < 0 || rank.index > rank.count) {
      throw config_error{"cannot deal a batch of " + std::to_string(batch) + " to rank " +
                         std::to_string(rank.index) + " of " + std::to_string(rank.count)};
    }
    const auto begun = detail::clock::now();
    auto coming = prefetch(batch, rank);
    auto rows = data_.finish(*coming.front().rows);
    *waited_ += detail::elapsed_since(begun);
    coming.erase(coming.begin());
    prefetched_ = std::move(coming);
    last_order_ = order_;
    last_batch_ = batch;
    order_.next(batch, rank);
    return rows;
  }

  /// The samples that any rank has in the batch that `next` returned last.
  std::vector<std::uint64_t> dealt_to(position rank) const {
    return sampler{last_order_}.next(last_batch_, rank);
  }

  /// The number of samples consumed so far, over all ranks.
  std::int64_t cursor() const { return order_.cursor(); }

  /// The data set's `identity`, the seed and the mixture.
  std::string identity() const {
    const auto mixed = weights_.empty() ? "" : ", " + weights_;
    return data_.identity() + ", seed " + std::to_string(seed_) + mixed;
  }

 private:
  struct request {
    std::vector<std::uint64_t> samples;
    std::shared_ptr<detail::batch_in_flight> rows{};
  };

  /// Starts the reads of this batch and the next ones. It keeps prefetches that have not failed.
  std::vector<request> prefetch(std::int64_t batch, position rank) {
    std::vector<request> coming;
    for (auto future = order_; std::ssize(coming) <= depth_;) {
      coming.push_back({future.next(batch, rank)});
      for (auto& old : prefetched_) {
        if (!old.rows || old.samples != coming.back().samples) continue;
        if (!data_.has_failed(*old.rows)) coming.back().rows = std::move(old.rows);
        break;
      }
    }
    prefetched_.clear();
    for (auto& each : coming) {
      if (!each.rows) each.rows = data_.begin(each.samples);
    }
    return coming;
  }

  token_dataset data_;
  sampler order_;
  sampler last_order_ = order_;
  std::int64_t last_batch_ = 0;
  std::uint64_t seed_;
  std::string weights_;  ///< The identity of the mixture, if there is one.
  int depth_;
  std::vector<request> prefetched_;
  std::shared_ptr<seconds> waited_ = std::make_shared<seconds>();
};

}  // namespace stint
