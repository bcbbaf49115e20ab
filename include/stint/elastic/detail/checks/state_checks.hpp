#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/mismatch.hpp>
#include <stint/checkpoint/detail/load/restore_plan.hpp>
#include <stint/core/detail/state_watches.hpp>
#include <stint/core/half.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/control_group.hpp>
#include <stint/elastic/detail/digests.hpp>
#include <stint/elastic/step_vote.hpp>

// Checks that the program treats its state as it has declared. Each throws `config_error` with the
// names concerned, before a fault can turn the mistake into a wrong result.
namespace stint::detail {

/// By a name, and by the part of the model that it belongs to.
using named_digests = std::map<std::pair<std::string, std::string>, std::uint64_t>;

/// Collective.
inline std::vector<std::string> names_that_differ(control_group& ranks, const named_digests& mine) {
  named_digests seen;
  std::set<std::string> names;
  for (const auto& theirs : ranks.distinct("digests by name", mine)) {
    for (const auto& [key, digest] : theirs) {
      if (seen.emplace(key, digest).first->second != digest) names.insert(key.first);
    }
  }
  return {names.begin(), names.end()};
}

using small_value_copy = std::vector<std::byte> state_contents::small_value::*;

inline named_digests digests_of_small_values(const state_contents& whole, small_value_copy copy) {
  named_digests all;
  for (const auto& [name, value] : whole.small_values) {
    auto bytes = value.value_bits;
    std::ranges::transform(bytes, value.*copy, bytes.begin(), std::bit_and{});
    all[{name, ""}] = hash_of(bytes);
  }
  return all;
}

/// Collective. A restore gives all ranks one rank's small values.
inline void require_equal_small_values(control_group& ranks, const state_contents& whole,
                                       small_value_copy copy) {
  const auto names = names_that_differ(ranks, digests_of_small_values(whole, copy));
  if (names.empty()) return;
  throw config_error{"the ranks differ in " + name_some(names) +
                     ", but a small value is the same on all; derive a rank's own value from a "
                     "shared one, or add it as a tensor with a region for each rank"};
}

/// Collective.
inline void require_equal_replicas(control_group& ranks, const state_contents& whole,
                                   const mesh& layout, copier& device, const std::string& remedy) {
  named_digests mine;
  for (const auto& [part, blocks] : replicated_parts(whole.blocks, layout)) {
    for (const auto& each : blocks) mine[{each.name, part}] += digest_of({each}, device);
  }
  const auto names = names_that_differ(ranks, mine);
  if (names.empty()) return;
  throw config_error{"in the first steps, ranks that should hold the same values differ in " +
                     name_some(names) + "; " + remedy};
}

/// Adds a rank's loss to the commit vote, beside those of the ranks with the same `role`.
inline void count_loss(double loss, bool may_be_partial, const std::string& role, step_vote& mine) {
  if (!is_finite_double(loss) || loss == 0) return;
  mine.count("stint: loss" + role, std::bit_cast<std::uint64_t>(std::abs(loss)));
  mine.raise("stint: partial loss", may_be_partial);
}

/// A loss that is computed from a complete sum is the same on all replicas.
inline void require_complete_loss(const step_vote& vote) {
  if (!vote.is_raised("stint: partial loss")) return;
  for (const auto& [topic, values] : vote.raw().counts) {
    if (!topic.starts_with("stint: loss")) continue;
    const auto least = std::bit_cast<double>(values.begin()->first);
    const auto most = std::bit_cast<double>(values.rbegin()->first);
    if (most <= 1.001 * least) continue;
    throw config_error{fmt::format(
        "the ranks report losses from {:g} to {:g} while an all-reduce is under way; give `.loss` "
        "that of the global batch, and call the communicator's `wait` before you compute with a "
        "sum",
        least, most)};
  }
}

[[noreturn]] inline void refuse_moved_vector(const std::string& name) {
  throw config_error{"the vector behind '" + name +
                     "' has grown or been given other memory, which the state does not know; size "
                     "it before `add`, and copy into it instead of assigning or swapping"};
}

inline void require_vectors_in_place(const state_contents& whole) {
  for (const auto& [name, vector] : whole.vectors) {
    if (vector.is_lasting() && vector.other_memory() != nullptr) refuse_moved_vector(name);
  }
}

/// Watches one generation's steps for changes of the state that no restore would reproduce.
class state_watch {
 public:
  /// Following the tensors takes two passes over them, so only a launch does, and not a recovery.
  state_watch(state_contents& whole, copier& device, bool follows_tensors)
      : whole_{&whole}, device_{&device}, follows_tensors_{follows_tensors} {
    std::set<const void*> known;
    for (const auto& each : whole.blocks) known.insert(each.data);
    for (auto& [name, vector] : whole.vectors) {
      vector.note_if_in_place();
      // A vector that has been moved may have left its place to another of the state's.
      const auto* other = vector.other_memory();
      if (other != nullptr && (vector.is_lasting() || !known.contains(other)))
        refuse_moved_vector(name);
    }
  }

  /// At the loop's condition. What changes after every commit would miss a step at each fault,
  /// unless it also changes after a restore, as a cursor does that reads one batch ahead.
  void between_steps() {
    if (std::exchange(is_in_step_, true) || updates_ > 2) return;
    for (const auto& [name, value] : whole_->small_values) {
      if (!value.has_changed()) continue;
      if (updates_ == 0) read_ahead_.insert(name);
      if (read_ahead_.contains(name) || changed_after_commit_.insert(name).second) continue;
      throw config_error{"'" + name +
                         "' has changed between a commit and the loop's condition, where a fault "
                         "would lose the change; change it within the step or in the update"};
    }
  }

  /// While nothing else uses the device's side stream.
  void before_update() const {
    if (updates_ == 1) require_saved_cursors();
    if (!after_first_update_ || updates_ != 1) return;
    require_vectors_in_place(*whole_);
    std::vector<std::string> names;
    for (const auto& [name, digest] : digests()) {
      const auto before = after_first_update_->find(name);
      if (before != after_first_update_->end() && before->second != digest) names.push_back(name);
    }
    if (names.empty()) return;
    throw config_error{name_some(names) +
                       " changed outside `commit`, so a step that is repeated after a fault would "
                       "change it twice; move the change into the update"};
  }

  void after_update() {
    is_in_step_ = false;
    ++unsaved_cursors::of_this_thread().commits;
    if (++updates_ <= 2) require_vectors_in_place(*whole_);
    if (updates_ == 1 && follows_tensors_) after_first_update_ = digests();
  }

 private:
  void require_saved_cursors() const {
    const auto& thread = unsaved_cursors::of_this_thread();
    if (thread.last_seen != thread.commits || !whole_->data_order().empty()) return;
    throw config_error{
        "the loop takes its samples from a sampler or a loader that is not in the state, so a "
        "fault or a resume would skip or repeat some; call its `add_to`"};
  }

  std::map<std::string, std::uint64_t> digests() const {
    std::map<std::string, std::uint64_t> all;
    for (const auto& each : whole_->blocks) {
      if (!each.on_host) all[each.name] += digest_of({each}, *device_);
    }
    return all;
  }

  const state_contents* whole_;
  copier* device_;
  bool follows_tensors_;
  std::set<std::string> read_ahead_;
  std::set<std::string> changed_after_commit_;
  std::optional<std::map<std::string, std::uint64_t>> after_first_update_;
  std::int64_t updates_ = 0;
  bool is_in_step_ = false;
};

}  // namespace stint::detail
