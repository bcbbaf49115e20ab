#include <utility>

#include <stint/elastic/detail/recovery/shard_metadata.hpp>
#include <stint/job/detail/job_impl.hpp>
#include <stint/job/detail/join_gate.hpp>
#include <stint/job/detail/services.hpp>

namespace stint::detail {

job_impl::job_impl(const options& setup, backend_facts backend, std::shared_ptr<copier> device,
                   std::optional<int> gpu) {
  auto completed = setup;
  completed.live_fingerprint.merge(backend.shared_by_ranks);
  if (!backend.abort_hazard.empty() && !std::exchange(completed.restart_processes, true)) {
    restart_notice_ = backend.abort_hazard + ", so all processes restart at a fault";
    if (!setup.snapshots || setup.snapshot_memory.empty()) {
      throw config_error{restart_notice_ +
                         ", from snapshots that outlive them: start this program with `stint run`, "
                         "or set STINT_SNAPSHOT_MEMORY"};
    }
  }
  job_ = std::make_shared<services>(std::move(completed), std::move(device), gpu);
}

const topology::binding& job_impl::binding() const { return job_->home.binding; }

std::unique_ptr<generation_impl> job_impl::join() {
  job_->fate->throw_if_given_up();
  const join_gate waiting{*job_, last_joined_};
  if (last_joined_ == 0 && !waiting.enter()) {
    waiting.throw_if_preempted();
    return nullptr;
  }
  job_->control.abandon(last_joined_, fault_kind::reported, "it asked for a new generation");
  if (last_joined_ > 0) waiting.reenter();
  const auto* kept = job_->last_state_lives.expired() ? nullptr : job_->last_state;
  job_->donations.lend(kept ? &kept->blocks : nullptr, kept ? pack(metadata_of(*kept)) : "");
  const scope_exit take_back{[&] { job_->donations.withdraw(); }};
  const auto place = job_->control.await_generation(last_joined_, [&] { waiting.leave_if_told(); });
  if (!place) {
    job_->memory.discard();
    waiting.throw_if_preempted();
    return nullptr;
  }
  last_joined_ = place->generation;
  job_->restarts.begin(*place);
  job_->events->begin_generation(*place);
  if (!restart_notice_.empty()) {
    job_->events->record_once(*place, {"warning", last_joined_, {{"cause", restart_notice_}}});
  }
  job_->health->desk().follow(place->generation, place->rank());
  return std::make_unique<generation_impl>(job_, *place);
}

void job_impl::give_up(const std::string& cause) { job_->fate->give_up(last_joined_, cause); }

void job_impl::preempt() { job_->notices.stop_job(); }

void job_impl::report(finding sign) { job_->health->report(std::move(sign)); }

}  // namespace stint::detail
