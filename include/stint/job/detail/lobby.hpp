#pragma once

#include <cstdint>
#include <string>
#include <thread>

#include <stint/job/detail/services.hpp>

namespace stint::detail {

/// What a process has to mind while it has no rank.
class lobby {
 public:
  lobby(services& job, std::int64_t last_joined) : job_{&job}, last_joined_{last_joined} {}

  /// Before its first generation: waits while its node is in quarantine, and then has it checked.
  /// False if the job is completed meanwhile.
  bool enter() const {
    if (!await_release()) return false;
    job_->health->admit();
    return true;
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
  bool await_release() const try {
    const auto& setup = job_->setup;
    admission rules{job_->control.self(), setup};
    const auto deadline = deadline_after(setup.regroup_timeout);
    const auto cause = setup.node + " is in quarantine, until `stint ctl DIR unquarantine`";
    for (int turn = 0; job_->book.is_quarantined(setup.node); ++turn) {
      if (turn == 0) job_->events->record({"waiting", 0, {{"cause", cause}}});
      if (rules.job_is_complete(job_->records.take_survey({job_->control.self()}))) return false;
      if (clock::now() > deadline) throw error{cause};
      leave_if_told();
      std::this_thread::sleep_for(setup.heartbeat_timeout / 20);
    }
    return true;
  } catch (const storage_error&) {
    return true;  // A restore asks again.
  }

  services* job_;
  std::int64_t last_joined_;
  instant entered_ = clock::now();
};

}  // namespace stint::detail
