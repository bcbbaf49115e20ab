#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/collectives.hpp>
#include <stint/comm/communicator.hpp>
#include <stint/core/error.hpp>

namespace stint {

/// Sums gradients over the ranks in buckets, on a stream of its own, while backward goes on.
///
/// Gradients that are neighbours in memory are reduced in place; others are packed. Buckets start
/// in a fixed order, whatever order the gradients come in. It lives for one generation.
template <communicator Communicator>
class reducer {
  using device_type = typename Communicator::device_type;
  using stream = stream_of<Communicator>;

 public:
  static constexpr std::size_t default_bucket_bytes = std::size_t{25} << 20U;

  /// List the gradients in the order in which backward finishes them.
  reducer(Communicator& group, std::vector<view> gradients,
          std::size_t bucket_bytes = default_bucket_bytes)
      : group_{&group},
        gradients_{std::move(gradients)},
        ready_(gradients_.size()),
        ordering_event_{group.device()},
        side_{group.device()} {
    for (std::size_t first = 0; first < gradients_.size(); first = buckets_.back().end) {
      buckets_.push_back(bucket_from(first, bucket_bytes));
    }
  }

  /// Gradient `index` is final once `producer` gets to this point. Any thread may call.
  void ready(std::size_t index, stream& producer) {
    const std::scoped_lock lock{mutex_};
    if (index >= ready_.size() || ready_[index]) {
      throw config_error{"gradient " + std::to_string(index) +
                         " is unknown, or was ready twice in one step"};
    }
    ready_[index] = true;
    order(producer, side_);
    while (finished_ < ready_.size() && ready_[finished_]) ++finished_;
    launch_finished_buckets();
  }

  /// Ends the step: reduces what was not reported, and makes `consumer` wait for all the sums.
  void finish(stream& consumer) {
    const std::scoped_lock lock{mutex_};
    order(consumer, side_);
    finished_ = ready_.size();
    launch_finished_buckets();
    detail::call_hooks::timed(*group_, consumer, [&] { order(side_, consumer); });
    ready_.assign(ready_.size(), false);
    finished_ = launched_ = 0;
  }

 private:
  struct bucket {
    std::size_t first;
    std::size_t end;
    view data;
    std::shared_ptr<std::byte> packed;  ///< Null if `data` is the gradients' own memory.
  };

  bucket bucket_from(std::size_t first, std::size_t limit) const {
    const auto type = gradients_[first].type();
    auto* low = gradients_[first].data();
    auto bytes = gradients_[first].bytes();
    bool contiguous = true;
    auto end = first + 1;
    for (; end < gradients_.size(); ++end) {
      const auto& next = gradients_[end];
      if (next.type() != type || bytes + next.bytes() > limit) break;
      if (next.data() + next.bytes() == low) {
        low = next.data();
      } else if (next.data() != low + bytes) {
        contiguous = false;
      }
      bytes += next.bytes();
    }
    auto packed = contiguous ? nullptr : group_->device().allocate(bytes);
    return {first, end, {packed ? packed.get() : low, bytes / size_of(type), type}, packed};
  }

  void order(stream& earlier, stream& later) {
    ordering_event_.record(earlier);
    later.wait(ordering_event_);
  }

  void launch_finished_buckets() {
    for (; launched_ < buckets_.size() && buckets_[launched_].end <= finished_; ++launched_) {
      const auto& next = buckets_[launched_];
      if (next.packed) copy_parts(next, true);
      group_->all_reduce(next.data, side_, reduction::sum);
      if (next.packed) copy_parts(next, false);
    }
  }

  void copy_parts(const bucket& whole, bool inwards) {
    auto* slot = whole.data.data();
    for (auto i = whole.first; i < whole.end; slot += gradients_[i++].bytes()) {
      auto* own = gradients_[i].data();
      group_->device().copy(inwards ? slot : own, inwards ? own : slot, gradients_[i].bytes(),
                            side_);
    }
  }

  Communicator* group_;
  std::vector<view> gradients_;
  std::vector<bucket> buckets_;
  std::mutex mutex_;
  std::vector<bool> ready_;
  std::size_t finished_ = 0;  ///< Gradients before this one are all ready.
  std::size_t launched_ = 0;
  typename device_type::event ordering_event_;
  stream side_;
};

}  // namespace stint
