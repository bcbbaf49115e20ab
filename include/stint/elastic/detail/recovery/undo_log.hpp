#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/state.hpp>
#include <stint/device/detail/copier.hpp>
#include <stint/elastic/detail/checks/state_checks.hpp>

namespace stint::detail {

/// Keeps a copy of the tensors that a communicating update overwrites, so that the state can go
/// back to its last step. The copy is in the device's memory, which is slow to allocate and to
/// free, so a job has one log for all its generations.
///
/// An update calls `record`, `begin`, `await_verdict` and `keep`. If it fails, it calls `revert` or
/// `forget` instead.
class undo_log {
 public:
  explicit undo_log(copier& device) : device_{&device} {}

  /// Queues the copy of the tensors that match the `patterns`, or of all if there are none.
  void record(state_contents& whole, const std::vector<std::string>& patterns) {
    if (whole.blocks.revision() != revision_ || patterns != patterns_) plan(whole, patterns);
    whole_ = &whole;
    device_->enqueue_gather(copy_.get(), parts_);
  }

  /// The copy must be complete. From here on the state is no source for anybody.
  void begin() {
    was_initial_ = whole_->initial;
    whole_->invalidate();
    stage_ = stage::writing;
  }

  bool covers(const std::string& name) const { return names_.contains(name); }
  bool has_begun() const { return stage_ != stage::none; }
  bool is_writing() const { return stage_ == stage::writing; }
  /// False once the update has added or removed a tensor.
  bool fits_state() const { return whole_->blocks.revision() == revision_; }

  /// The update is complete, and nothing uses the state's memory.
  void await_verdict() { stage_ = stage::undecided; }

  /// Survivors that are too few to settle a vote save the last step while they wait, and may yet
  /// learn that the new one counts. So this puts the last step back and keeps the new one.
  void revert_if_undecided() {
    if (stage_ != stage::undecided) return;
    go_back();
    stage_ = stage::reverted;
  }

  /// The step counts. Leaves its values in the state, for the caller to confirm.
  void keep() {
    if (std::exchange(stage_, stage::none) != stage::reverted) return;
    whole_->invalidate();
    swap();
  }

  /// The step does not count. Nothing may use the state's memory any more.
  void revert() {
    const auto was = std::exchange(stage_, stage::none);
    if ((was == stage::writing || was == stage::undecided) && fits_state()) go_back();
  }

  /// Leaves the state as it is, which is lost if the update has written to it.
  void forget() { stage_ = stage::none; }

 private:
  enum class stage : std::uint8_t { none, writing, undecided, reverted };

  static constexpr std::size_t most_scratch_bytes = std::size_t{16} << 20U;

  static std::set<std::string> names_matching(const state_contents& whole,
                                              const std::vector<std::string>& patterns) {
    if (patterns.empty()) return whole.names;
    std::set<std::string> found;
    for (const auto& pattern : patterns) {
      if (whole.names.contains(pattern)) {
        found.insert(pattern);
        continue;
      }
      if (pattern.find('*') == std::string::npos) {
        throw config_error{"the update overwrites '" + pattern + "', which is not in the state; " +
                           "use a pattern with * for tensors that only some ranks have"};
      }
      for (const auto& name : whole.names) {
        if (::fnmatch(pattern.c_str(), name.c_str(), 0) == 0) found.insert(name);
      }
    }
    return found;
  }

  void plan(const state_contents& whole, const std::vector<std::string>& patterns) {
    revision_ = 0;
    require_memory_in_place(whole);
    names_ = names_matching(whole, patterns);
    parts_.clear();
    scratch_offset_ = scratch_bytes_ = 0;
    for (const auto& each : whole.blocks) {
      if (each.on_host || each.bytes() == 0 || !covers(each.name)) continue;
      parts_.push_back({each.data, scratch_offset_, each.bytes()});
      scratch_offset_ += each.bytes();
      scratch_bytes_ = std::max(scratch_bytes_, std::min(each.bytes(), most_scratch_bytes));
    }
    if (const auto bytes = scratch_offset_ + scratch_bytes_; bytes > capacity_) {
      capacity_ = 0;
      copy_.reset();
      copy_ = device_->allocate(bytes);
      capacity_ = bytes;
    }
    patterns_ = patterns;
    revision_ = whole.blocks.revision();
  }

  void go_back() {
    swap();
    whole_->blocks.hold_all();
    whole_->initial = was_initial_;
  }

  /// Exchanges the tensors' contents with the copy's.
  void swap() {
    require_memory_in_place(*whole_);
    auto* scratch = copy_.get() + scratch_offset_;
    for (const auto& [tensor, offset, bytes] : parts_) {
      for (std::size_t at = 0; at < bytes; at += scratch_bytes_) {
        auto* live = const_cast<std::byte*>(tensor) + at;
        auto* kept = copy_.get() + offset + at;
        const auto count = std::min(scratch_bytes_, bytes - at);
        device_->enqueue(scratch, live, count);
        device_->enqueue(live, kept, count);
        device_->enqueue(kept, scratch, count);
      }
    }
    device_->synchronize();
  }

  copier* device_;
  state_contents* whole_ = nullptr;
  stage stage_ = stage::none;
  bool was_initial_ = false;

  // The plan, which holds for one revision of a state's blocks and one list of patterns.
  std::uint64_t revision_ = 0;
  std::vector<std::string> patterns_;
  std::set<std::string> names_;
  std::vector<copier::gathered> parts_;
  std::size_t scratch_offset_ = 0;  ///< After the tensors.
  std::size_t scratch_bytes_ = 0;

  std::shared_ptr<std::byte> copy_;
  std::size_t capacity_ = 0;
};

}  // namespace stint::detail
