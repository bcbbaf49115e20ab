#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <vector>

#include <stint/checkpoint/detail/save/shard_plan.hpp>
#include <stint/checkpoint/detail/sharding/coverage.hpp>
#include <stint/device/detail/copier.hpp>

namespace stint::detail {

/// Finds a state that the program has changed while it was being copied, even if it has put the
/// values back since, as a loop does that swaps other weights in to evaluate them. It takes a few
/// excerpts before the copy begins, and compares the image with those.
class copy_check {
 public:
  explicit copy_check(copier& device) : device_{&device} {}

  void reserve() {
    if (!excerpts_) excerpts_ = device_->allocate_host(most_excerpts * excerpt_bytes);
  }

  /// On the training thread. It does not wait for an update that is still queued.
  void begin(const shard_plan& plan) {
    const auto& copies = plan.tensor_copies;
    const auto count = std::min(copies.size(), device_->affordable_excerpts(most_excerpts));
    taken_.clear();
    ++turn_;
    for (std::size_t i = 0; i < count; ++i) {
      auto part = copies[(i * copies.size() / count + turn_) % copies.size()];
      // The copy gets to the end last, so a change has had the most time there.
      const auto skipped = part.bytes - std::min(part.bytes, excerpt_bytes);
      part = {part.from + skipped, part.offset + skipped, part.bytes - skipped};
      auto* to = excerpts_.get() + taken_.size() * excerpt_bytes;
      if (device_->take_excerpt(to, part.from, part.bytes)) taken_.push_back(part);
    }
  }

  /// Once all of the image has arrived. A flipped bit is left to the comparison of replicas.
  void verify(const shard_plan& plan, const std::byte* image) const {
    for (std::size_t i = 0; i < taken_.size(); ++i) {
      const auto* before = excerpts_.get() + i * excerpt_bytes;
      if (bits_that_differ({before, taken_[i].bytes}, image + taken_[i].offset) < 2) continue;
      throw state_error{"'" + plan.name_at(taken_[i].offset) +
                        "' changed outside `commit`, or before `wait`, while it was being saved; "
                        "change it only in the update, and evaluate other values in a tensor of "
                        "their own"};
    }
  }

 private:
  static constexpr std::size_t most_excerpts = 64;
  static constexpr std::size_t excerpt_bytes = 64;

  copier* device_;
  std::shared_ptr<std::byte> excerpts_;
  std::vector<copier::gathered> taken_;
  std::size_t turn_ = 0;
};

}  // namespace stint::detail
