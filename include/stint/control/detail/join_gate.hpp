#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <thread>

#include <stint/control/detail/command.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/membership/rendezvous/election_policy.hpp>
#include <stint/health/detail/quarantine.hpp>

// What can keep a process from asking for a rank, and what it makes of a job that has finished.
namespace stint::detail {

/// A copy of a live run's directory names the original's coordinator, and has its secret. So the
/// coordinator is asked whether it sees a file that this process has just made.
inline void require_own_directory(job_context& job, const process& self) {
  const auto& store = job.stores.rendezvous;
  if (!scheme_of(store.locate("")).empty()) return;
  const auto run = generation_records{store}.take_survey({self});
  if (!run.newest || run.newest->generation != run.sealed || run.finished || run.coordinator_dead)
    return;
  const auto& coordinator = run.newest->coordinator;
  try {
    const visibility_probe probe{store};
    if (job.rpc.ask(coordinator.rpc_endpoint(), rpc_service::ping, probe.key(), seconds{1}).empty())
      return;
  } catch (const regroup&) {
    return;  // It is gone, or will be replaced.
  }
  throw config_error{fmt::format(
      "{} is a copy of the directory of a job that is still alive on {}; use `stint fork`, or "
      "remove {} from the copy",
      store.locate(""), coordinator.host, store.locate("generations"))};
}

/// The other end of that.
inline std::string answer_ping(const any_store& rendezvous, std::string_view key) {
  return visibility_probe::is_missing(rendezvous, std::string{key}) ? "absent" : "";
}

/// Tells a process that cannot join yet whether its job has been completed without it.
class completion_watch {
 public:
  completion_watch(const job_context& job, const process& self)
      : self_{self},
        records_{job.stores.rendezvous},
        policy_{self, job.rules},
        turns_{job.rules, self.id()} {}

  /// False also between this process's turns at the store, and if the store fails.
  bool is_complete() try {
    return turns_.take_turn() && policy_.job_is_complete(records_.take_survey({self_}));
  } catch (const storage_error&) {
    return false;
  }

 private:
  process self_;
  generation_records records_;
  election_policy policy_;
  poll_schedule turns_;
};

/// Waits while this node is in quarantine. False if the job is completed meanwhile.
inline bool await_release(const job_context& job, const join_attempt& join) try {
  const auto deadline = deadline_after(job.rules.regroup_timeout);
  const auto cause = job.self.node + " is in quarantine, until `stint ctl DIR unquarantine`";
  poll_schedule turns{job.rules, job.rpc.self().id};
  for (int look = 0; !turns.take_turn() || quarantine{job.markers}.contains(job.self.node);
       ++look) {
    if (look == 0) job.events->record({"waiting", 0, {{"cause", cause}}});
    if (join.is_job_complete()) return false;
    if (clock::now() > deadline) throw error{cause};
    std::this_thread::sleep_for(job.rules.heartbeat_timeout / 20);
  }
  return true;
} catch (const storage_error&) {
  return true;  // A restore asks again.
}

/// For a spare of a job that has finished, which must ask to be started again too.
inline void throw_if_job_was_preempted(const job_context& job, const process& self) {
  const auto sealed = generation_records{job.stores.rendezvous}.take_survey({self}).sealed;
  if (!was_preempted(job.markers, sealed)) return;
  throw preempted{"the job has been preempted; the same command resumes it"};
}

}  // namespace stint::detail
