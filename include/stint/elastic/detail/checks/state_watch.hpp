#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/checks/loss_check.hpp>
#include <stint/elastic/detail/checks/state_checks.hpp>
#include <stint/elastic/detail/checks/step_calls.hpp>
#include <stint/elastic/detail/checks/tensor_samples.hpp>

namespace stint::detail {

/// Watches one generation's steps for changes of the state that no restore would reproduce, and
/// throws `config_error` with the name of what has changed. It also runs the `loss_check`.
class state_watch {
 public:
  /// Starts the topics in the commit vote that name a tensor which has changed outside `commit`.
  static constexpr std::string_view changed_topic = "stint: changed ";

  /// Whether a rank has seen such a change.
  static bool has_seen_change(const step_vote& vote) {
    const auto first = vote.raw().counts.lower_bound(std::string{changed_topic});
    return first != vote.raw().counts.end() && first->first.starts_with(changed_topic);
  }

  /// Adds to a vote that a tensor has changed, of whose piece there are that many copies.
  static void report_change(step_vote& mine, const std::string& name, std::uint64_t copies) {
    mine.count(std::string{changed_topic} + name, copies);
  }

  /// The changed tensors that have no replica, and whose change may yet be the hardware's. In a
  /// run's first steps none may: the program has not been seen to leave them alone.
  static std::vector<std::string> possible_corruption(const generation_state& gen,
                                                      const step_vote& vote) {
    std::vector<std::string> names;
    if (!gen.job->checksums_state || gen.step() <= 1 || gen.steps_made == 0) return names;
    for (const auto& [topic, by_copies] : vote.raw().counts) {
      if (topic.starts_with(changed_topic) && by_copies == histogram{{1, 1}})
        names.push_back(topic.substr(changed_topic.size()));
    }
    return names;
  }

  /// `is_launch` is false for a recovery, which must not be slowed by passes over the state.
  state_watch(const generation_state& gen, step_calls& calls, tensor_samples& samples,
              bool is_launch)
      : gen_{&gen},
        whole_{&gen.state()},
        calls_{&calls},
        samples_{&samples},
        is_launch_{is_launch} {
    samples.begin_generation();
    unsaved_cursors::of_this_thread().commits += 2;  // What was dealt so far is in no step.
    std::set<const void*> known;
    const auto is_known = [&](const void* memory) {
      if (known.empty()) {
        for (const auto& each : whole_->blocks) known.insert(each.data);
      }
      return known.contains(memory);
    };
    for (auto& [name, vector] : gen.state().vectors) {
      vector.note_if_in_place();
      // A vector that has been moved may have left its place to another of the state's.
      const auto* other = vector.other_memory();
      if (other != nullptr && (vector.is_lasting() || !is_known(other))) refuse_moved_vector(name);
    }
  }

  /// At the loop's condition. A small value that has changed since the commit is one of the
  /// `late_changes`, unless the program also changes it after a restore, as it does a cursor that
  /// reads a batch ahead. A fault can cut that code short, so no value may depend on it in each
  /// step.
  void between_steps() {
    if (std::exchange(is_in_step_, true)) return;
    if (steps() == 0) return before_first_step();
    std::set<std::string> changed;
    for (const auto& [name, value] : whole_->small_values) {
      const bool has_changed = value.has_changed();
      if (has_changed) changed.insert(name);
      auto& streak = changes_in_a_row_[name];
      streak = has_changed && !read_ahead_.contains(name) ? streak + 1 : 0;
      if (streak < (steps() == 2 ? 2 : longest_streak)) continue;
      throw config_error{"'" + name +
                         "' has changed between a commit and the loop's condition, where a fault "
                         "would lose the change; change it within the step or in the update"};
    }
    if (std::ranges::includes(read_ahead_, changed)) return;
    gen_->job->late_changes.note(*whole_, changed);
    if (auto* checkpoints = gen_->job->saves.checkpoints) checkpoints->save_late_changes(*gen_);
  }

  /// While nothing else uses the device's side stream.
  void before_vote(const step_report& report, step_vote& mine) {
    loss_.before_vote(*gen_, *calls_, report.loss, mine);
    if (steps() == 1) require_saved_cursors();
    if (std::has_single_bit(static_cast<std::uint64_t>(steps()))) require_no_collective_writes();
    for (const auto& name : samples_->changed()) report_change(mine, name, copies_of(name));
  }

  /// A change on one rank alone may be the hardware's, so it is left to the corruption component,
  /// if that looks for such changes.
  void after_vote(const step_vote& vote) {
    loss_.after_vote(vote, *calls_);
    std::vector<std::string> names;
    for (const auto& [topic, by_copies] : vote.raw().counts) {
      if (!topic.starts_with(changed_topic)) continue;
      if (!gen_->job->compares_replicas || total_of(by_copies) > 1 || by_copies.contains(1))
        names.push_back(topic.substr(changed_topic.size()));
    }
    if (names.empty() || names == possible_corruption(*gen_, vote)) return;
    throw config_error{name_some(names) +
                       " changed outside `commit`, so a step that is repeated after a fault would "
                       "change it twice; move the change into the update"};
  }

  void after_update() {
    is_in_step_ = false;
    ++unsaved_cursors::of_this_thread().commits;
    if (steps() <= 2) require_memory_in_place(*whole_);
    samples_->take(gen_->state());
    // Over a run, these passes read no more than the excerpts do.
    const auto step = static_cast<std::uint64_t>(gen_->step());
    if ((is_launch_ && steps() == 1) ||
        (std::has_single_bit(step) && 2 * whole_->bytes() / tensor_samples::step_bytes < step)) {
      samples_->add_digests();
    }
  }

  /// The code after the loop may change the tensors, and a fault may yet send the job back to them.
  /// An epoch's end is not worth a pass over the state.
  void after_loop() {
    if (!samples_->is_taken()) samples_->take(gen_->state());
    if (gen_->step() == gen_->last_step || steps() == 0) samples_->add_digests();
  }

 private:
  static constexpr std::int64_t longest_streak = 16;

  std::int64_t steps() const { return gen_->steps_made; }

  void before_first_step() {
    for (const auto& [name, value] : whole_->small_values) {
      if (value.has_changed()) read_ahead_.insert(name);
    }
    gen_->job->late_changes.repeat_in(*whole_);
    first_cursors_ = saved_cursors();
  }

  std::uint64_t copies_of(const std::string& name) const {
    const auto& axes = std::ranges::find(whole_->blocks, name, &block::name)->split_over;
    return static_cast<std::uint64_t>(gen_->mesh().across_others(axes).count);
  }

  /// The positions of the samplers and loaders that are in the state.
  std::vector<std::int64_t> saved_cursors() const {
    std::vector<std::int64_t> positions;
    for (const auto& [name, value] : whole_->small_values) {
      if (!value.order.empty()) positions.push_back(*static_cast<const std::int64_t*>(value.live));
    }
    return positions;
  }

  /// If the steps also draw from a saved sampler, the other may well serve validation.
  void require_saved_cursors() const {
    const auto& thread = unsaved_cursors::of_this_thread();
    if (thread.last_seen != thread.commits || saved_cursors() != first_cursors_) return;
    throw config_error{
        "each step takes samples from a sampler or a loader that is not in the state, or from a "
        "copy of one that is, so a fault or a resume would skip or repeat some; call its "
        "`add_to(state)` before the job runs, also if it only serves validation"};
  }

  /// A collective that writes the values which are there already changes nothing until it fails.
  void require_no_collective_writes() const {
    for (const auto& each : whole_->blocks) {
      if (each.on_host || !calls_->has_written({each.data, each.bytes()})) continue;
      throw config_error{"a collective writes to '" + each.name +
                         "', where a fault would leave garbage; give the collective a buffer that "
                         "is not in the state, and copy from that in the update"};
    }
  }

  const generation_state* gen_;
  const state_contents* whole_;
  step_calls* calls_;
  tensor_samples* samples_;
  bool is_launch_;
  std::vector<std::int64_t> first_cursors_ = saved_cursors();
  loss_check loss_;
  std::set<std::string> read_ahead_;
  std::map<std::string, std::int64_t> changes_in_a_row_;
  bool is_in_step_ = false;
};

}  // namespace stint::detail
