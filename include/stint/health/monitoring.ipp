#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include <stint/core/detail/periodic_timer.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/recovery/restore_attempt.hpp>
#include <stint/health/checks.hpp>
#include <stint/health/detail/interfaces.hpp>
#include <stint/health/detail/links/link_monitor.hpp>
#include <stint/health/detail/monitor/monitor.hpp>
#include <stint/health/detail/remediation.hpp>
#include <stint/health/detail/straggler_blame.hpp>
#include <stint/health/monitoring.hpp>

namespace stint::detail {

/// Checks this process before it joins, and watches it afterwards. The watching is done on a thread
/// that can be abandoned, since a driver's call need not return when its GPU is lost.
class health_component final : public builtin_component, public health_service {
 public:
  static constexpr auto name = "health";

  health_component(job_context& job, const health_options& setup)
      : job_{&job},
        setup_{setup},
        target_{job.self.machine,         {},
                job.self.binding.nics,    job.self.gpu,
                job.self.gpu.has_value(), job.self.local_rank == 0,
                job.stores.checkpoints},
        remediation_{std::make_shared<remediation>(
            setup,
            domain_findings::origin{job.self.machine.where.nvlink_domain, job.self.node,
                                    job.self.host()},
            job.rules.ranks / std::max(job.self.local_size, 1), job.stores.rendezvous,
            job.sink())} {
    if (job.self.gpu && job.self.binding.gpu) target_.gpus = {*job.self.binding.gpu};
    // The Xid behind a CUDA error is often only moments old.
    job.fatal->before_exit([look = poll_task(), thread = thread_] {
      thread->post(look);
      thread->drain(seconds{10});
    });
  }

  /// Throws `config_error` if this process is not fit, since its replacement would be no fitter.
  bool before_join(join_attempt& join) override {
    if (join.last_generation > 0) {
      pause_if_fabric_may_be_recovering(join.last_generation);
      return true;
    }
    if (!await_own_fabric(join)) return false;
    if (std::exchange(has_run_checks_, true)) return true;
    if (setup_.checks.depth != check_depth::none) {
      const auto failures = remediation_->admit(run_checks(target_, setup_.checks));
      if (!failures.empty())
        throw config_error{job_->self.host() + " fails its checks: " + failures};
    }
    if (setup_.monitor_interval > seconds{0}) start_monitor();
    return true;
  }

  void after_join(generation_state& gen) override {
    remediation_->follow(gen.number(), gen.view.rank());
    links_.after_join(gen);
  }

  void before_restore(restore_attempt& restore) override {
    stragglers_.begin_generation(restore.gen, restore.markers);
    restore.expected_outage = [this](const std::set<std::string>& present) {
      return remediation_->domain().longest_wait_except(present);
    };
  }

  void after_restore(generation_context& /*gen*/, restored_from source) override {
    links_.after_restore(source);
  }

  void before_vote(generation_context& /*gen*/, const step_report& /*report*/,
                   step_vote& mine) override {
    stragglers_.before_vote(mine);
    links_.before_vote(mine);
  }

  void after_update(generation_context& context, const committed_step& step) override {
    auto& gen = generation_state::of(context);
    if (auto sign = stragglers_.after_update(gen, step)) report(std::move(*sign));
    links_.after_update(gen, step);
  }

  void report(finding sign) override {
    thread_->post([to = remediation_, sign = std::move(sign)] { to->handle(sign); });
  }

  /// A replacement with the same rank would not show whether the hardware is to blame.
  void report_wrong_result(finding sign, certainty how_sure) override {
    remediation_->handle(std::move(sign), how_sure);
    auto* moves = job_->find<move_component>();
    if (moves != nullptr && verdict() == remedy::restart)
      moves->leave_rank_after_restart(remediation_->rank(), true);
  }

  remedy verdict() const override { return remediation_->verdict(); }
  std::string cause() const override { return remediation_->cause(); }

 private:
  /// The GPU that this process trains on, if it belongs to an NVLink fabric.
  const topology::gpu* gpu_in_fabric() const {
    return !target_.gpus.empty() && target_.gpus[0].fabric ? target_.gpus.data() : nullptr;
  }

  /// False if the job is completed meanwhile.
  bool await_own_fabric(const join_attempt& join) const {
    const auto* gpu = gpu_in_fabric();
    if (gpu == nullptr) return true;
    // The snapshots may be all that is left, and they end with this host's launcher.
    bool has_saved = false;
    const auto save = [&] {
      auto* checkpoints = job_->saves.checkpoints;
      if (checkpoints != nullptr && !std::exchange(has_saved, true))
        checkpoints->save_without_generation({});
    };
    bool is_complete = false;
    const auto goes_on = [&](const fabric_status& status, seconds waited) {
      if (waited == seconds{0}) remediation_->announce_wait(status);
      if (waited > std::min(job_->rules.join_timeout, setup_.fabric_timeout / 2)) save();
      try {
        is_complete = join.is_job_complete();
      } catch (const preempted&) {
        save();
        throw;
      }
      return !is_complete;
    };
    const auto status = await_fabric(gpu->uuid, setup_.fabric_timeout, goes_on);
    if (!is_complete && status.is_usable() && !gpu->fabric->is_complete) {
      job_->fatal->leave(0,
                         "its GPU has joined an NVLink domain, which a new process will discover");
    }
    return !is_complete;
  }

  /// If the last generation could not even restore, the NVLink fabric may be recovering, and
  /// failing again and again at once would end the job.
  void pause_if_fabric_may_be_recovering(std::int64_t last_generation) const {
    const auto* gpu = gpu_in_fabric();
    const auto timeout = setup_.fabric_timeout;
    if (gpu == nullptr || timeout <= seconds{0} || job_->last_restored_in == last_generation)
      return;
    // A member cannot wait without holding up the other domains, but its replacement can.
    if (const auto status = fabric_status::read(gpu->uuid); status.is_down()) {
      job_->fatal->leave(last_generation, status.evidence);
    }
    // The driver does not see the troubles of other hosts. A job that never ran has no such excuse.
    const auto* snapshots = job_->saves.snapshots;
    const bool has_run =
        job_->last_restored_in > 0 || (snapshots != nullptr && snapshots->holds_any());
    if (gpu->fabric->domain().empty() || !has_run) return;
    if (const auto failing_for = job_->restarts.exempt(timeout)) {
      std::this_thread::sleep_for(std::min(*failing_for, job_->rules.heartbeat_timeout / 2));
    }
  }

  void start_monitor() {
    thread_->post([watch = monitor_, target = target_, setup = setup_,
                   folders = job_->stores.folders] { watch->emplace(target, setup, folders); });
    timer_.emplace("stint-health", [this, is_first = true]() mutable {
      if (!std::exchange(is_first, false) && thread_->backlog() == 0) thread_->post(poll_task());
      return setup_.monitor_interval;
    });
  }

  std::function<void()> poll_task() const {
    return [watch = monitor_, to = remediation_] {
      if (!*watch) return;
      for (const auto& each : (*watch)->poll()) to->handle(each);
    };
  }

  job_context* job_;
  health_options setup_;
  check_target target_;
  std::shared_ptr<remediation> remediation_;
  bool has_run_checks_ = false;
  std::shared_ptr<std::optional<monitor>> monitor_ = std::make_shared<std::optional<monitor>>();
  std::shared_ptr<serial_executor> thread_ = std::make_shared<serial_executor>("stint-health");
  straggler_blame stragglers_{*job_, setup_.straggler_factor, thread_};
  link_monitor links_{*job_, setup_, [this](finding sign) { report(std::move(sign)); }};
  std::optional<periodic_timer> timer_;
};

}  // namespace stint::detail

namespace stint::components {

component_list health(const health_options& setup) {
  return detail::builtin<detail::health_component>(detail::hook_order::health, setup);
}

}  // namespace stint::components
