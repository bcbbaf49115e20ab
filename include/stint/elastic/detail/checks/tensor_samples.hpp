#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include <stint/core/detail/hash.hpp>
#include <stint/device/detail/copier.hpp>
#include <stint/elastic/detail/checks/state_checks.hpp>

namespace stint::detail {

/// Copies excerpts of a state's tensors after an update, and tells later which of them have
/// changed. Each step has other excerpts, and its cost does not depend on the state's size. It owns
/// pinned memory, which is slow to free, so a job has one for all its generations.
class tensor_samples {
 public:
  static constexpr std::size_t most_excerpts = 32;
  static constexpr std::size_t excerpt_bytes = std::size_t{8} << 10U;
  static constexpr std::size_t step_bytes = most_excerpts * excerpt_bytes;

  explicit tensor_samples(copier& device) : device_{&device} {}

  /// Pins the memory, so that no step has to.
  void begin_generation() {
    if (!copies_) copies_ = device_->allocate_host(2 * step_bytes);
  }

  bool is_taken() const { return sampled_ != nullptr; }

  /// It does not wait for an update that is still queued. The choice follows from the state's step,
  /// so replicas make the same.
  void take(state_contents& whole) {
    // A prime, so it meets every block before any again.
    constexpr std::uint64_t stride = 1'000'003;
    forget();
    sampled_ = &whole;
    revision_ = whole.blocks.revision();
    const auto& blocks = whole.blocks.all();
    const auto count = blocks.size();
    const auto step = static_cast<std::uint64_t>(whole.at.step);
    const auto wanted = device_->affordable_excerpts(most_excerpts);
    for (std::size_t i = 0; count > 0 && i < wanted; ++i) {
      const auto& owner = blocks[(scramble(2 * step) % count + i * stride) % count];
      const auto parts = (owner.bytes() + excerpt_bytes - 1) / excerpt_bytes;
      if (owner.on_host || i / count >= parts) continue;
      const auto offset = (scramble(2 * step + 1) % parts + i / count) % parts * excerpt_bytes;
      const auto bytes = std::min(excerpt_bytes, owner.bytes() - offset);
      if (!copy(excerpts_.emplace_back(excerpt{owner.name, owner.data, offset, bytes}), 0))
        excerpts_.pop_back();
    }
  }

  /// After `take`. Excerpts can miss a change of a few elements, which a pass over all finds.
  void add_digests() {
    if (!digests_.empty()) return;
    require_memory_in_place(*sampled_);
    for (const auto& each : sampled_->blocks) {
      if (!each.on_host && each.bytes() > 0) digests_[each.data] = digest_of({each}, *device_);
    }
  }

  /// Their names, among the tensors that the state still holds. Those that it does not may have
  /// been freed.
  std::set<std::string> changed() {
    std::set<std::string> found;
    if (sampled_ == nullptr) return found;
    const auto held = sampled_->blocks.held();
    const auto is_held = [&](const excerpt& each) {
      if (sampled_->blocks.revision() == revision_) return !held.empty();
      return std::ranges::count(held, each.block, &block::data) > 0;
    };
    for (const auto& each : excerpts_) {
      if (is_held(each)) copy(each, step_bytes);
    }
    device_->synchronize();
    for (const auto& each : excerpts_) {
      const auto* before = place_of(each);
      if (is_held(each) && std::memcmp(before, before + step_bytes, each.bytes) != 0)
        found.insert(each.name);
    }
    for (const auto& each : digests_.empty() ? held.first(0) : held) {
      const auto known = each.bytes() > 0 ? digests_.find(each.data) : digests_.end();
      if (known == digests_.end()) continue;
      require_memory_in_place(*sampled_, each.name);
      if (known->second != digest_of({each}, *device_)) found.insert(each.name);
    }
    return found;
  }

  /// Call before memory that has been in the program's hands since its commit becomes the source of
  /// a restore or a save. If it has changed, it no longer holds its step. `live` may be null.
  void invalidate_if_changed(const state_contents* live) {
    if (sampled_ == live && !changed().empty()) sampled_->invalidate();
    forget();
  }

 private:
  struct excerpt {
    std::string name;
    const std::byte* block;
    std::size_t offset;
    std::size_t bytes;
  };

  void forget() {
    sampled_ = nullptr;
    excerpts_.clear();
    if (!digests_.empty()) digests_ = {};
  }

  std::byte* place_of(const excerpt& part) const {
    return copies_.get() + static_cast<std::size_t>(&part - excerpts_.data()) * excerpt_bytes;
  }

  bool copy(const excerpt& part, std::size_t shift) const {
    require_memory_in_place(*sampled_, part.name);  // Otherwise it may have been freed.
    return device_->take_excerpt(place_of(part) + shift, part.block + part.offset, part.bytes);
  }

  copier* device_;
  std::shared_ptr<std::byte> copies_;  ///< Those after the update, then those of `changed`.
  state_contents* sampled_ = nullptr;
  std::uint64_t revision_ = 0;
  std::vector<excerpt> excerpts_;
  std::unordered_map<const std::byte*, std::uint64_t> digests_;  ///< By a block's memory.
};

}  // namespace stint::detail
