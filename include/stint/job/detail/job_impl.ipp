#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <stint/elastic/detail/snapshot/shared_memory_pool.hpp>
#include <stint/job/detail/job_impl.hpp>
#include <stint/job/detail/job_member.hpp>

namespace stint::detail {

job_impl::job_impl(options setup, const component_list& parts, backend_facts backend,
                   std::shared_ptr<copier> device, std::optional<int> gpu) {
  occupy_standard_descriptors();
  setup.live_fingerprint.merge(backend.shared_by_ranks);
  setup.snapshot_memory = shared_memory_pool::reachable(setup.snapshot_memory);
  if (!backend.abort_hazard.empty() && !std::exchange(setup.restart_processes, true)) {
    restart_notice_ = backend.abort_hazard + ", so all processes restart at a fault";
    if (!setup.snapshots || setup.snapshot_memory.empty()) {
      throw config_error{restart_notice_ +
                         ", from snapshots that outlive them: start this program with `stint run`, "
                         "or set STINT_SNAPSHOT_MEMORY"};
    }
  }
  setup.validate();
  member_ = std::make_shared<job_member>(setup, parts, std::move(device), gpu);
}

std::unique_ptr<generation_impl> job_impl::join(const std::function<void()>& warm_up_backend) {
  auto& job = member_->context;
  auto& membership = member_->membership;
  const auto& self = membership.self();
  const auto& builtins = member_->builtins;
  job.fatal->throw_if_given_up();

  join_attempt attempt{member_->last_joined};
  const auto while_joining = [&] {
    for (auto* each : builtins) each->while_joining(attempt);
  };
  attempt.is_job_complete = [&, watch = completion_watch{job, self}]() mutable {
    const bool is_complete = watch.is_complete();
    if (!is_complete) while_joining();
    return is_complete;
  };

  const bool is_first = attempt.last_generation == 0;
  if (is_first && !member_->setup.run_store)
    ignoring_store_failure([&] { require_own_directory(job, self); });
  membership.abandon(attempt.last_generation, fault_kind::reported,
                     "it asked for a new generation");
  const bool may_join =
      (!is_first || await_release(job, attempt)) &&
      std::ranges::all_of(builtins, [&](auto* each) { return each->before_join(attempt); });
  if (may_join && !std::exchange(has_warmed_up_, true)) {
    const auto& setup = member_->setup;
    // Where all processes start together, nobody trains meanwhile.
    if (setup.ranks > 1 && !setup.restart_processes) warm_up_backend();
    if (setup.warm_up) setup.warm_up(mesh{0, setup.ranks, setup.axes, setup.overlays});
  }
  const auto view =
      may_join ? membership.await_generation(attempt.last_generation, while_joining) : std::nullopt;
  if (!view) {
    if (may_join && job.saves.snapshots != nullptr) job.saves.snapshots->discard();
    if (!member_->has_finished)
      ignoring_store_failure([&] { throw_if_job_was_preempted(job, self); });
    return nullptr;
  }

  member_->last_joined = view->generation;
  job.restarts.begin(*view);
  job.events->begin_generation(*view);
  if (!restart_notice_.empty())
    job.events->record_once(*view, {"warning", view->generation, {{"cause", restart_notice_}}});
  return std::make_unique<generation_impl>(member_, *view);
}

const topology::binding& job_impl::binding() const { return member_->context.self.binding; }

void job_impl::preempt() { member_->notices.stop_job(); }

void job_impl::report(finding sign) {
  member_->context.require<health_service>("report", "health").report(std::move(sign));
}

}  // namespace stint::detail
