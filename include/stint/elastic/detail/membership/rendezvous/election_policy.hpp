#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include <stint/elastic/detail/membership/local_view.hpp>
#include <stint/elastic/detail/membership/poll_schedule.hpp>
#include <stint/elastic/rules.hpp>

// What a process without a generation does next, and how soon it tries again.
namespace stint::detail {

/// Decides from a `survey` what a process without a generation does: claim the next one, follow the
/// newest claim, exit because the job is complete, or give up because another job owns the run.
class election_policy {
 public:
  election_policy(process self, const membership_rules& rules)
      : self_{std::move(self)},
        fingerprint_{rules.fingerprint},
        heartbeat_timeout_{rules.heartbeat_timeout},
        one_death_ends_all_{rules.restart_processes} {
    fingerprint_.insert(rules.live_fingerprint.begin(), rules.live_fingerprint.end());
  }

  claim claim_for(std::int64_t generation) const {
    return {generation, self_, protocol_version, fingerprint_, heartbeat_timeout_.count()};
  }

  /// How long a member of `last` waits before it reads the records. That grows with its node, so
  /// that most are asked to rejoin before they reach the store.
  seconds delay_for(const local_view& last, process_id culprit) const {
    const bool root_is_lost = last.coordinator.where.id == culprit;
    const int turn = std::max(0, last.self.node - (root_is_lost ? 1 : 0));
    const auto level = static_cast<double>(std::bit_width(static_cast<unsigned>(turn)));
    return std::min(seconds{0.04} * level * level, heartbeat_timeout_ / 5);
  }

  /// Why this process must give up, if it must. Another fingerprint matters only once its job shows
  /// that it is alive. What a dead job has left is judged by its checkpoints.
  std::optional<std::string> refusal(const survey& run) {
    if (!run.newest || is_compatible(*run.newest)) return std::nullopt;
    if (run.newest->protocol != protocol_version) {
      return "it speaks protocol version " + std::to_string(run.newest->protocol) +
             " and this program version " + std::to_string(protocol_version);
    }
    const auto sign = sign_of_life(run);
    if (other_job_sign_.empty()) other_job_sign_ = sign;
    if (sign == other_job_sign_) return std::nullopt;
    return differences(run.newest->fingerprint, fingerprint_);
  }

  /// Whether the job that this process was started for is complete. A run that an earlier launch
  /// completed does not count: it is there to be continued.
  bool job_is_complete(const survey& run) {
    const auto finished = run.finished ? run.sealed : 0;
    if (!finished_at_first_sight_) finished_at_first_sight_ = finished;
    return finished != 0 && (finished != finished_at_first_sight_ || run.same_launch);
  }

  /// Whether to claim the next generation rather than follow the newest claim. `gave_up_on` is the
  /// last generation whose coordinator this process could not reach.
  bool may_claim(const survey& run, std::int64_t gave_up_on, instant now) {
    if (!run.newest) return true;
    const auto newest = run.newest->generation;
    const bool is_sealed = run.sealed == newest;
    const bool is_vacant = run.coordinator_dead || run.newest->coordinator.id() == self_.id();
    if (run.finished ? is_sealed || is_vacant
                     : is_vacant && (run.sealed == 0 || run.all_members_dead)) {
      return true;
    }
    if (one_death_ends_all_ && run.any_member_dead && (is_sealed || is_vacant)) return true;
    if (run.is_member && !run.finished) return is_sealed || is_vacant || gave_up_on == newest;
    if (const auto sign = sign_of_life(run); sign != last_sign_of_life_) {
      last_sign_of_life_ = sign;
      quiet_since_ = now;
    }
    return now - quiet_since_ > 3 * heartbeat_timeout_;
  }

  bool may_follow(const survey& run) const {
    return is_compatible(*run.newest) && run.newest->coordinator.id() != self_.id();
  }

 private:
  bool is_compatible(const claim& theirs) const {
    return theirs.protocol == protocol_version && theirs.fingerprint == fingerprint_;
  }

  static std::string sign_of_life(const survey& run) {
    return std::to_string(run.newest->generation) + run.beat + (run.finished ? " finished" : "");
  }

  process self_;
  fingerprint fingerprint_;
  std::string other_job_sign_;  ///< The first sign of life of a job with another fingerprint.
  seconds heartbeat_timeout_;
  bool one_death_ends_all_;
  std::optional<std::int64_t> finished_at_first_sight_;
  std::string last_sign_of_life_;
  instant quiet_since_;
};

/// Paces the attempts of `protocol` to get into a generation, with exponential back-off. It also
/// keeps how long the process has waited and why, for the `waiting` event and the final error.
class join_backoff {
 public:
  join_backoff(const membership_rules& rules, process_id self)
      : turns_{rules, self},
        warn_after_{rules.heartbeat_timeout},
        timeout_{rules.regroup_timeout} {}

  static seconds longest_delay(const membership_rules& rules) {
    return std::max<seconds>(max_delay, poll_schedule::period_of(rules));
  }

  /// Ends the wait: the process has a rank, or is a spare.
  void reset() {
    since_.reset();
    delay_ = min_delay;
    has_warned_ = false;
    reason_.clear();
  }

  void set_reason(std::string reason) { reason_ = std::move(reason); }
  std::string reason() const { return reason_.empty() ? "no answer yet" : reason_; }

  /// The first few attempts are quick in a job of any size, since a regrouping is soon over.
  seconds next_delay(instant now) {
    const auto delay = std::exchange(delay_, std::min(2 * delay_, max_delay));
    return delay < quick ? delay : turns_.pause(delay, now);
  }

  bool has_timed_out(instant now) { return waited(now) > timeout_; }

  /// True once in each wait.
  bool should_warn(instant now) {
    return !reason_.empty() && waited(now) > warn_after_ && !std::exchange(has_warned_, true);
  }

 private:
  static constexpr seconds min_delay{0.01};
  static constexpr seconds quick{0.1};
  static constexpr seconds max_delay{0.5};

  seconds waited(instant now) {
    if (!since_) since_ = now;
    return now - *since_;
  }

  poll_schedule turns_;
  seconds warn_after_;
  seconds timeout_;
  std::optional<instant> since_;
  seconds delay_ = min_delay;
  bool has_warned_ = false;
  std::string reason_;
};

}  // namespace stint::detail
