#include <fmt/core.h>

#include <algorithm>
#include <tuple>

#include <stint/core/detail/system.hpp>
#include <stint/topology/detail/discovery/hwloc_probe.hpp>
#include <stint/topology/detail/discovery/nvml_probe.hpp>
#include <stint/topology/detail/discovery/scheduler_probe.hpp>
#include <stint/topology/detail/discovery/verbs_probe.hpp>
#include <stint/topology/discovery.hpp>

namespace stint {
namespace detail {

/// Overrides the scheduler's location with the driver's, and both with the user's variables. A
/// driver that denies a domain is believed too: NCCL would not use NVLink there in any case.
inline void settle_location(topology::host& host, const std::optional<std::string>& drivers_domain,
                            const environment& variables) {
  auto& [domain, switches] = host.where;
  if (const auto given = variables.text("STINT_NVLINK_DOMAIN")) {
    domain = *given;
  } else if (drivers_domain) {
    if (drivers_domain->empty() && !domain.empty()) {
      host.unknowns.push_back(fmt::format(
          "NVML: the GPUs are in no NVLink domain, though the scheduler names {}", domain));
    }
    domain = *drivers_domain;
  }
  if (const auto given = variables.text("STINT_SWITCHES")) {
    switches = separated_by(given->find('\n') == std::string::npos ? ',' : '\n', *given);
    std::erase(switches, "");
  }
  if (switches.empty()) {
    host.unknowns.emplace_back(
        "switches: none is named by SLURM_TOPOLOGY_ADDR, node labels or STINT_SWITCHES");
  }
}

}  // namespace detail

topology::host topology::discover(const environment& variables, const location& labelled) {
  host result;
  result.name = detail::configured_host_name(variables);
  detail::hwloc_probe::add_to(result, variables);
  detail::add_rdma_ports(result);
  const auto drivers_domain = detail::nvml_probe::add_to(result);
  result.where = detail::scheduled_location(variables, labelled, result.unknowns);
  detail::settle_location(result, drivers_domain, variables);

  std::ranges::sort(result.gpus, {}, [](const gpu& each) { return std::tie(each.pci.address); });
  std::ranges::sort(result.nics, {}, [](const nic& each) {
    return std::tie(each.pci.address, each.name, each.port);
  });
  return result;
}

}  // namespace stint
