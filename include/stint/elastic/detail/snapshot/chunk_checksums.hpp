#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/save/shard_plan.hpp>
#include <stint/core/version.hpp>

namespace stint::detail {

/// The checksums of the last snapshot's chunks, by the memory that each was copied from. They spare
/// the check for corruption a pass over the state. Any thread may call.
class chunk_checksums {
 public:
  void publish(version at, const std::shared_ptr<const shard_plan>& plan,
               const std::vector<std::uint64_t>& sums) {
    const std::scoped_lock lock{mutex_};
    if (std::exchange(plan_, plan) != plan) places_.clear();
    at_ = at;
    sums_ = sums;
  }

  std::optional<std::uint64_t> find(version at, std::span<const std::byte> chunk) {
    const std::scoped_lock lock{mutex_};
    if (!plan_ || at != at_) return std::nullopt;
    if (places_.empty()) {
      for (std::size_t place = 0; const auto& each : plan_->chunk_sources)
        places_[{each.data(), each.size()}] = place++;
    }
    const auto found = places_.find({chunk.data(), chunk.size()});
    return found != places_.end() ? std::optional{sums_.at(found->second)} : std::nullopt;
  }

 private:
  std::mutex mutex_;
  version at_{};
  std::shared_ptr<const shard_plan> plan_;
  std::vector<std::uint64_t> sums_;
  std::map<std::pair<const std::byte*, std::size_t>, std::size_t> places_;  ///< Among `sums_`.
};

}  // namespace stint::detail
