#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/periodic_timer.hpp>
#include <stint/elastic/detail/local_topology.hpp>
#include <stint/health/checks.hpp>
#include <stint/health/detail/monitor/monitor.hpp>
#include <stint/health/detail/remediation.hpp>

namespace stint::detail {

/// Checks this process before it joins, and watches over it afterwards on a thread that can be
/// abandoned: a driver's call need not return when its GPU is lost.
class health_monitor {
 public:
  health_monitor(const options& setup, const local_topology& home, std::optional<int> gpu,
                 const any_store& storage, std::shared_ptr<remediation> desk)
      : rules_{setup.health},
        target_{home.machine,          {},     home.binding.nics, gpu, gpu.has_value(),
                setup.local_rank == 0, storage},
        desk_{std::move(desk)} {
    if (gpu && home.binding.gpu) target_.gpus = {*home.binding.gpu};
    for (const auto& each : {setup.run_dir, setup.checkpoint_dir}) {
      if (!each.empty()) folders_.push_back(each);
    }
  }

  remediation& desk() const { return *desk_; }

  /// The GPU that this process trains on, if it belongs to an NVLink fabric.
  const topology::gpu* gpu_in_fabric() const {
    return !target_.gpus.empty() && target_.gpus[0].fabric ? target_.gpus.data() : nullptr;
  }

  /// Throws `config_error` if this process is not fit, since its replacement would be no fitter.
  void admit() {
    if (std::exchange(has_examined_, true)) return;
    if (rules_.checks.depth != check_depth::none) {
      const auto failures = desk_->admit(examine(target_, rules_.checks));
      if (!failures.empty())
        throw config_error{target_.machine.name + " fails its checks: " + failures};
    }
    if (rules_.monitor_interval <= seconds{0}) return;
    thread_.post([watch = monitor_, target = target_, rules = rules_, folders = folders_] {
      watch->emplace(target, rules, folders);
    });
    clock_.emplace("stint-health", [this, is_first = true]() mutable {
      if (!std::exchange(is_first, false) && thread_.backlog() == 0) look();
      return rules_.monitor_interval;
    });
  }

  /// Any thread may call these two.
  void report(finding sign) {
    thread_.post([desk = desk_, sign = std::move(sign)] { desk->handle(sign); });
  }

  /// Before the process exits, since the Xid behind a CUDA error is often moments old.
  void take_last_look() {
    look();
    thread_.drain(seconds{10});
  }

 private:
  void look() {
    thread_.post([watch = monitor_, desk = desk_] {
      if (!*watch) return;
      for (const auto& each : (*watch)->news()) desk->handle(each);
    });
  }

  health_options rules_;
  check_target target_;
  std::vector<std::string> folders_;
  std::shared_ptr<remediation> desk_;
  bool has_examined_ = false;
  std::shared_ptr<std::optional<monitor>> monitor_ = std::make_shared<std::optional<monitor>>();
  serial_executor thread_{"stint-health"};
  std::optional<periodic_timer> clock_;
};

}  // namespace stint::detail
