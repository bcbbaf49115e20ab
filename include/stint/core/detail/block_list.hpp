#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include <stint/core/detail/block.hpp>

namespace stint::detail {

/// The blocks of a state, in the order in which they were added, and which of them are *held*: have
/// the contents of the state's version. A block that is added is not, so those always come first.
///
/// A removal takes effect when the list is next read, so that many removals cost one pass.
class block_list {
 public:
  void add(block more) {
    blocks_.push_back(std::move(more));
    revise();
  }

  void remove(const std::string& name) {
    removed_[name] = blocks_.size();
    revise();
  }

  /// Equal only for lists with the same blocks, so that a plan can tell whether it still holds.
  std::uint64_t revision() const { return revision_; }

  void hold_all() { held_ = size(); }
  void hold_none() { held_ = 0; }
  std::span<const block> held() const { return {all().data(), held_}; }
  bool is_all_held() const { return held().size() == size(); }

  const std::vector<block>& all() const {
    if (!removed_.empty()) compact();
    return blocks_;
  }

  operator const std::vector<block>&() const { return all(); }
  auto begin() const { return all().begin(); }
  auto end() const { return all().end(); }
  std::size_t size() const { return all().size(); }
  bool empty() const { return all().empty(); }

 private:
  void revise() {
    static constinit std::atomic<std::uint64_t> revisions = 0;
    revision_ = ++revisions;
  }

  void compact() const {
    const auto was_held = held_;
    std::size_t kept = 0;
    for (std::size_t i = 0; i < blocks_.size(); ++i) {
      const auto removal = removed_.find(blocks_[i].name);
      if (removal == removed_.end() || removal->second <= i) {
        std::swap(blocks_[kept++], blocks_[i]);
      } else if (i < was_held) {
        --held_;
      }
    }
    blocks_.resize(kept);
    removed_.clear();
  }

  mutable std::vector<block> blocks_;
  /// Each name, and how many blocks there were when it was removed.
  mutable std::unordered_map<std::string, std::size_t> removed_;
  mutable std::size_t held_ = 0;
  std::uint64_t revision_ = 0;
};

inline std::vector<const block*> addresses_of(std::span<const block> blocks) {
  std::vector<const block*> addresses;
  addresses.reserve(blocks.size());
  for (const auto& each : blocks) addresses.push_back(&each);
  return addresses;
}

}  // namespace stint::detail
