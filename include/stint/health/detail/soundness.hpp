#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/recovery/restore_attempt.hpp>

namespace stint::detail {

/// Remembers how far the state is known to be sound, and takes a run back there once corruption has
/// been found. What must outlast the processes is kept in the run's markers.
class soundness {
 public:
  /// The last steps after which each kind of digest agreed. Negative until that is known.
  std::int64_t replicas = -1;
  std::int64_t arithmetic = -1;

  explicit soundness(job_context& job) : job_{&job} {}

  /// Collective. The coordinator rolls back if an earlier generation has found corruption.
  void before_restore(restore_attempt& restore) {
    restore.undoes_corruption = true;
    is_cross_checked_ = is_cross_checked_ || std::ranges::count(restore.markers, cross_checked) > 0;
    if (restore.gen.view.is_coordinator()) try {
        const auto& timeline = job_->timeline;
        if (const auto sound = timeline.last_version_before_corruption(restore.markers)) {
          roll_back(restore.gen, *sound);
        } else if (const auto step = timeline.last_step_before_corruption(restore.markers)) {
          roll_back(restore.gen, checkpoint_through(*step));
        }
      } catch (const storage_error& problem) {
        throw regroup{problem.what()};
      }
    const std::vector<std::int64_t> mine{replicas, arithmetic, is_cross_checked_ ? 1 : 0};
    for (const auto& theirs : restore.gen.ranks().distinct("the last sound steps", mine)) {
      replicas = std::max(replicas, theirs.at(0));
      arithmetic = std::max(arithmetic, theirs.at(1));
      is_cross_checked_ = is_cross_checked_ || theirs.at(2) != 0;
    }
  }

  void after_restore(std::int64_t step) {
    for (auto* each : {&replicas, &arithmetic}) *each = *each < 0 ? step : std::min(*each, step);
    protect_last_sound();
  }

  void note_cross_check(bool is_coordinator) {
    if (!std::exchange(is_cross_checked_, true) && is_coordinator) {
      ignoring_store_failure([&] { job_->markers.add(cross_checked); });  // This launch knows it.
    }
    protect_last_sound();
  }

  /// Cross-checks can be further apart than the checkpoints that are kept.
  void protect_last_sound() const {
    auto* checkpoints = job_->saves.checkpoints;
    if (is_cross_checked_ && checkpoints != nullptr) checkpoints->keep_one_through(arithmetic);
  }

 private:
  static constexpr const char* cross_checked = "cross-checked";

  version checkpoint_through(std::int64_t last_good) const {
    const auto saved = job_->timeline.checkpoints();
    version target;
    for (const auto at : saved) {
      if (at.step <= last_good) target = at;
    }
    const auto* checkpoints = job_->saves.checkpoints;
    if (target == version{} && checkpoints != nullptr &&
        checkpoints->may_have_deleted(last_good, saved.size())) {
      throw no_progress{fmt::format(
          "the state was corrupted after step {}, and no checkpoint that old has been kept; "
          "`stint rollback` goes on from a later one",
          last_good)};
    }
    return target;
  }

  /// The restore then takes the newest copy up to `target`, from whichever tier has one.
  void roll_back(const generation_state& gen, version target) const {
    auto skipped =
        job_->timeline.rollbacks().skipped_in(std::max<std::int64_t>(target.generation, 1));
    job_->timeline.roll_back({gen.number() - 1, target, std::move(skipped)});
    job_->events->record(
        {"command",
         gen.number(),
         {{"name", "rollback"}, {"by", "the check for corruption"}, {"step", target.step}}});
  }

  job_context* job_;
  bool is_cross_checked_ = false;  ///< Ever, in this run.
};

}  // namespace stint::detail
