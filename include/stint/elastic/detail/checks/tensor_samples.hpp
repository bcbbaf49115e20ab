#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include <stint/device/detail/copier.hpp>
#include <stint/elastic/detail/checks/state_checks.hpp>

namespace stint::detail {

/// Copies excerpts of a state's tensors after an update, and tells before the next which of them
/// have changed. Each step has other excerpts, and its cost does not depend on the state's size.
/// It owns pinned memory, which is slow to free, so a job has one for all its generations.
class tensor_samples {
 public:
  static constexpr std::size_t most_excerpts = 32;
  static constexpr std::size_t excerpt_bytes = std::size_t{8} << 10U;
  static constexpr std::size_t step_bytes = most_excerpts * excerpt_bytes;

  explicit tensor_samples(copier& device) : device_{&device} {}

  /// Pins the memory, so that no step has to.
  void begin_generation() {
    if (!copies_) copies_ = device_->allocate_host(2 * step_bytes);
    excerpts_.clear();
  }

  /// It does not wait for an update that is still queued. The choice follows from `step`, so
  /// replicas make the same.
  void take(const state_contents& whole, std::uint64_t step) {
    // A prime, so it meets every block before any again.
    constexpr std::uint64_t stride = 1'000'003;
    constexpr std::size_t most_queued = 8;  // A copy on a stream costs a call of the driver.
    excerpts_.clear();
    revision_ = whole.blocks.revision();
    const auto blocks = whole.blocks.size();
    if (blocks == 0) return;
    const bool is_direct = device_->is_readable_now();
    const auto first_block = scramble(2 * step) % blocks;
    for (std::size_t i = 0; i < (is_direct ? most_excerpts : most_queued); ++i) {
      const auto& owner = whole.blocks.all()[(first_block + i * stride) % blocks];
      const auto parts = (owner.bytes() + excerpt_bytes - 1) / excerpt_bytes;
      if (owner.on_host || i / blocks >= parts) continue;
      // CUDA would block for a copy within the host's memory.
      if (!is_direct && !device_->holds(owner.data)) continue;
      const auto offset = (scramble(2 * step + 1) % parts + i / blocks) % parts * excerpt_bytes;
      excerpts_.push_back({&owner, offset, std::min(excerpt_bytes, owner.bytes() - offset)});
    }
    copy(whole, copies_.get(), is_direct);
  }

  /// The names of the tensors whose excerpts are no longer as they were taken.
  std::set<std::string> changed(const state_contents& whole) const {
    if (excerpts_.empty() || whole.blocks.revision() != revision_) return {};
    const auto* before = copies_.get();
    copy(whole, copies_.get() + step_bytes, device_->is_readable_now());
    device_->synchronize();
    std::set<std::string> names;
    for (const auto& [owner, offset, bytes] : excerpts_) {
      if (std::memcmp(before, before + step_bytes, bytes) != 0) names.insert(owner->name);
      before += bytes;
    }
    return names;
  }

 private:
  struct excerpt {
    const block* owner;
    std::size_t offset;
    std::size_t bytes;
  };

  void copy(const state_contents& whole, std::byte* to, bool is_direct) const {
    for (const auto& [owner, offset, bytes] : excerpts_) {
      require_vector_in_place(whole, owner->name);  // Otherwise its memory may have been freed.
      if (is_direct) {
        std::memcpy(to, owner->data + offset, bytes);
      } else {
        device_->enqueue(to, owner->data + offset, bytes);
      }
      to += bytes;
    }
  }

  copier* device_;
  std::shared_ptr<std::byte> copies_;  ///< Those after the update, then those before the next.
  std::vector<excerpt> excerpts_;
  std::uint64_t revision_ = 0;
};

}  // namespace stint::detail
