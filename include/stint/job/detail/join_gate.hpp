#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <thread>
#include <utility>

#include <stint/control/detail/remote_job.hpp>
#include <stint/health/detail/monitor/fabric_status.hpp>
#include <stint/job/detail/services.hpp>

namespace stint::detail {

/// What a process has to mind while it has no rank.
class join_gate {
 public:
  join_gate(services& job, std::int64_t last_joined) : job_{&job}, last_joined_{last_joined} {}

  /// Before its first generation: waits while its node is in quarantine or its NVLink fabric
  /// recovers, and then has it checked. False if the job is completed meanwhile.
  bool enter() const {
    require_own_directory();
    if (!await_release() || !await_own_fabric()) return false;
    job_->health->admit();
    return true;
  }

  /// Before a later generation. If the last one could not even restore, the NVLink fabric may be
  /// recovering, and failing again and again at once would end the job.
  void reenter() const {
    const auto* gpu = job_->health->gpu_in_fabric();
    const auto& restore = job_->last_restore;
    const auto timeout = job_->setup.health.fabric_timeout;
    if (gpu == nullptr || timeout <= seconds{0} || (restore && restore->first == last_joined_))
      return;
    // A member cannot wait without holding up the other domains, but its replacement can.
    if (const auto status = fabric_status::read(gpu->uuid); status.is_down())
      job_->fate->leave(last_joined_, status.evidence);
    // The driver does not see the troubles of other hosts. A job that never ran has no such excuse.
    if (gpu->fabric->domain().empty() || (!restore && job_->memory.inventory().empty())) return;
    if (const auto failing_for = job_->restarts.excuse(timeout))
      std::this_thread::sleep_for(std::min(*failing_for, job_->setup.heartbeat_timeout / 2));
  }

  /// It may hold the only copy of some state, so it gives a regrouping time to come first.
  void leave_if_told() const {
    if (last_joined_ > 0 && elapsed_since(entered_) < 2 * job_->setup.heartbeat_timeout) return;
    if (preemption::must_leave() || job_->notices.must_stop()) {
      job_->checkpoints.drain();
      throw preempted{"preempted while waiting for a rank"};
    }
    if (const auto& desk = job_->health->desk(); desk.verdict() != remedy::ignore) {
      job_->fate->leave(last_joined_, desk.cause());
    }
  }

  /// Once the job has finished. Its spares must ask to be started again too.
  void throw_if_preempted() const try {
    if (job_->has_finished) return;
    if (job_->book.was_preempted(job_->records.take_survey({job_->control.self()}).sealed)) {
      throw preempted{"the job has been preempted; the same command resumes it"};
    }
  } catch (const storage_error&) {  // NOLINT(bugprone-empty-catch): its ranks have said so.
  }

 private:
  /// A copy of a live run's directory names the original's coordinator, and has its secret. So the
  /// coordinator is asked whether it sees a file that this process has just made.
  void require_own_directory() const try {
    const auto& store = job_->rendezvous;
    if (job_->setup.run_store || !scheme_of(store.locate("")).empty()) return;
    const auto run = job_->records.take_survey({job_->control.self()});
    if (!run.newest || run.newest->generation != run.sealed || run.finished || run.coordinator_dead)
      return;
    const auto key = "visible-" + random_token();
    store.replace(key, bytes_of(""));
    std::string answer;
    try {
      answer = remote_job{job_->setup, {}}.ask(run.newest->coordinator, {.host = key}, seconds{1});
    } catch (const regroup&) {  // NOLINT(bugprone-empty-catch): it is gone, or will be replaced.
    }
    store.remove(key);
    if (answer.empty()) return;
    throw config_error{fmt::format(
        "{} is a copy of the directory of a job that is still alive on {}; use `stint fork`, or "
        "remove {} from the copy",
        store.locate(""), run.newest->coordinator.host, store.locate("generations"))};
  } catch (const storage_error&) {  // NOLINT(bugprone-empty-catch): joining needs the store too.
  }

  bool await_release() const try {
    const auto& setup = job_->setup;
    election_policy rules{job_->control.self(), setup};
    const auto deadline = deadline_after(setup.regroup_timeout);
    const auto cause = setup.node + " is in quarantine, until `stint ctl DIR unquarantine`";
    for (int turn = 0; job_->book.is_quarantined(setup.node); ++turn) {
      if (turn == 0) job_->events->record({"waiting", 0, {{"cause", cause}}});
      if (is_complete(rules)) return false;
      if (clock::now() > deadline) throw error{cause};
      leave_if_told();
      std::this_thread::sleep_for(setup.heartbeat_timeout / 20);
    }
    return true;
  } catch (const storage_error&) {
    return true;  // A restore asks again.
  }

  bool await_own_fabric() const {
    const auto* gpu = job_->health->gpu_in_fabric();
    if (gpu == nullptr) return true;
    const auto& setup = job_->setup;
    election_policy rules{job_->control.self(), setup};
    bool is_over = false;
    bool has_salvaged = false;
    const auto goes_on = [&](const fabric_status& status, seconds waited) {
      if (waited == seconds{0}) job_->health->desk().announce_wait(status);
      // The snapshots may be all that is left, and they end with this host's launcher.
      const bool is_long = waited > std::min(setup.join_timeout, setup.health.fabric_timeout / 2);
      if ((is_long || preemption::must_leave() || job_->notices.must_stop()) &&
          !std::exchange(has_salvaged, true)) {
        job_->emergency_save.carry_out({}, job_->control.self().id());
      }
      leave_if_told();
      try {
        is_over = is_complete(rules);
      } catch (const storage_error&) {  // NOLINT(bugprone-empty-catch): the next turn asks again.
      }
      return !is_over;
    };
    const auto status = await_fabric(gpu->uuid, setup.health.fabric_timeout, goes_on);
    if (is_over) return false;
    if (status.is_usable() && !gpu->fabric->is_complete)
      job_->fate->leave(0,
                        "its GPU has joined an NVLink domain, which a new process will discover");
    return true;
  }

  bool is_complete(election_policy& rules) const {
    return rules.job_is_complete(job_->records.take_survey({job_->control.self()}));
  }

  services* job_;
  std::int64_t last_joined_;
  instant entered_ = clock::now();
};

}  // namespace stint::detail
