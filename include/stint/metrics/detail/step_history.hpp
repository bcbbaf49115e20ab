#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <utility>
#include <vector>

namespace stint::detail {

/// The steps that a run may go back to. Null stands for every step.
using rewind_targets = std::multiset<std::int64_t>;

/// A value as it was after each step, so that it can follow a run that goes back. To stay small,
/// the history forgets all but the latest steps and the rewind targets.
template <class T>
class step_history {
 public:
  bool empty() const { return entries_.empty(); }

  /// Before the first step, these are 0 and `T{}`.
  std::int64_t step() const { return empty() ? 0 : entries_.back().step; }
  T& newest() { return last().value; }
  const T& previous() const { return (entries_.size() > 1 ? entries_.end()[-2] : origin_).value; }

  void push(std::int64_t number, T value, const rewind_targets* targets) {
    last().next = number;
    entries_.push_back({number, number, std::move(value)});
    if (targets != nullptr && entries_.size() >= next_pruning_) prune(*targets);
  }

  /// False if the value at that step was forgotten. The history has then gone back further.
  bool abandon_after(std::int64_t number) {
    if (step() <= number) return true;
    while (!empty() && step() > number) entries_.pop_back();
    return last().next > number;
  }

  template <class Io>
  friend void fields(Io io, step_history& self) {
    io("origin", self.origin_);
    io("entries", self.entries_);
  }

 private:
  /// Several times what a restore from a snapshot loses by default.
  static constexpr std::size_t latest_kept = 128;

  struct entry {
    std::int64_t step = 0;
    std::int64_t next = 0;  ///< The step that followed, which may be forgotten.
    T value{};

    template <class Io>
    friend void fields(Io io, entry& self) {
      io("step", self.step);
      io("next", self.next);
      io("value", self.value);
    }
  };

  entry& last() { return empty() ? origin_ : entries_.back(); }

  void prune(const rewind_targets& targets) {
    const auto latest = entries_.end() - latest_kept;
    const auto is_needless = [&](const entry& each) {
      const auto target = targets.lower_bound(each.step);
      return target == targets.end() || *target >= each.next;
    };
    entries_.erase(std::remove_if(entries_.begin(), latest, is_needless), latest);
    next_pruning_ = 2 * entries_.size();
  }

  entry origin_;
  std::vector<entry> entries_;
  std::size_t next_pruning_ = latest_kept;
};

}  // namespace stint::detail
