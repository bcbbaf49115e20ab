#pragma once

#include <list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/health/detail/checks/check_target.hpp>
#include <stint/health/detail/monitor/fabric_status.hpp>
#include <stint/health/detail/monitor/gpu_sensor.hpp>
#include <stint/health/detail/monitor/host_resources.hpp>
#include <stint/health/detail/monitor/kernel_log.hpp>
#include <stint/health/detail/monitor/rdma_ports.hpp>
#include <stint/health/finding.hpp>
#include <stint/health/options.hpp>

namespace stint::detail {

/// The passive checks of one process, which the job's health monitor polls during training: the
/// GPUs, the kernel's log, the RDMA ports, memory and disks. Faults from before its start do not
/// count.
class monitor {
 public:
  monitor(const check_target& target, const health_options& rules, std::vector<std::string> folders)
      : log_{rules.checks.kernel_log},
        filter_{target.gpus.empty() ? "" : target.gpus[0].pci.address, target.is_host_leader} {
    log_.skip_to_end();
    for (const auto& each : target.gpus) {
      gpus_.emplace_back(each, !log_.problem().empty()).poll();
      if (each.fabric) fabrics_.emplace_back(each.uuid, rules.fabric_timeout);
    }
    std::vector<std::string> devices;
    for (const auto& each : target.nics) {
      using enum topology::link_layer;
      if (each.layer != infiniband && each.layer != roce && each.layer != efa) continue;
      devices.push_back(each.name);
      adapters_.emplace_back(each.name);
    }
    if (!devices.empty() || target.is_host_leader)
      ports_.emplace(rules.checks.infiniband_sysfs, devices);
    if (target.is_host_leader) resources_.emplace(std::move(folders));
  }

  /// The findings since the last call. It can block for as long as a driver or a file system does.
  std::vector<finding> poll() {
    std::vector<finding> found;
    const auto collect = [&](auto& source) {
      for (auto& each : source.poll()) found.push_back(std::move(each));
    };
    // A GPU's state comes before its Xids, which it may make needless to compare with other hosts'.
    for (auto& each : gpus_) collect(each);
    for (auto& each : findings_in_kernel_log(log_.new_lines(), filter_))
      found.push_back(std::move(each));
    for (auto& each : fabrics_) collect(each);
    for (auto& each : adapters_) collect(each);
    if (ports_) collect(*ports_);
    if (resources_) collect(*resources_);
    return found;
  }

 private:
  kernel_log log_;
  log_filter filter_;
  std::list<gpu_sensor> gpus_;
  std::vector<fabric_watch> fabrics_;
  std::list<rdma_events> adapters_;
  std::optional<port_watch> ports_;
  std::optional<resource_watch> resources_;
};

}  // namespace stint::detail
