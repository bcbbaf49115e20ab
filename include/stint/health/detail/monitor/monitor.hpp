#pragma once

#include <list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/health/detail/checks/check_target.hpp>
#include <stint/health/detail/monitor/fabric_watch.hpp>
#include <stint/health/detail/monitor/gpu_sensor.hpp>
#include <stint/health/detail/monitor/host_resources.hpp>
#include <stint/health/detail/monitor/kernel_log.hpp>
#include <stint/health/detail/monitor/rdma_events.hpp>
#include <stint/health/detail/monitor/rdma_ports.hpp>
#include <stint/health/finding.hpp>
#include <stint/health/options.hpp>

namespace stint::detail {

/// The passive checks of one process. What happened before it began does not count.
class monitor {
 public:
  monitor(const check_target& target, const health_options& rules, std::vector<std::string> folders)
      : log_{rules.checks.kernel_log},
        interest_{target.gpus.empty() ? "" : target.gpus[0].pci.address, target.speaks_for_host} {
    log_.skip_to_end();
    for (const auto& each : target.gpus) {
      gpus_.emplace_back(each, !log_.problem().empty()).news();
      if (each.fabric) fabrics_.emplace_back(each.uuid, rules.fabric_timeout);
    }
    std::vector<std::string> devices;
    for (const auto& each : target.nics) {
      using enum topology::link_layer;
      if (each.layer != infiniband && each.layer != roce && each.layer != efa) continue;
      devices.push_back(each.name);
      adapters_.emplace_back(each.name);
    }
    if (!devices.empty() || target.speaks_for_host)
      ports_.emplace(rules.checks.infiniband_sysfs, devices);
    if (target.speaks_for_host) resources_.emplace(std::move(folders));
  }

  /// It can block for as long as a driver or a file system does.
  std::vector<finding> news() {
    std::vector<finding> found;
    const auto ask = [&](auto& source) {
      for (auto& each : source.news()) found.push_back(std::move(each));
    };
    // A GPU's state comes before its Xids, which it may make needless to compare with other hosts'.
    for (auto& each : gpus_) ask(each);
    for (auto& each : findings_in_kernel_log(log_.new_lines(), interest_))
      found.push_back(std::move(each));
    for (auto& each : fabrics_) ask(each);
    for (auto& each : adapters_) ask(each);
    if (ports_) ask(*ports_);
    if (resources_) ask(*resources_);
    return found;
  }

 private:
  kernel_log log_;
  log_interest interest_;
  std::list<gpu_sensor> gpus_;
  std::vector<fabric_watch> fabrics_;
  std::list<rdma_events> adapters_;
  std::optional<port_watch> ports_;
  std::optional<resource_watch> resources_;
};

}  // namespace stint::detail
