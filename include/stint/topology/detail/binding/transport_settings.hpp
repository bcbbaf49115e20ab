#pragma once

#include <string>

#include <stint/core/detail/text.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/binding/nccl_variables.hpp>
#include <stint/topology/detail/binding/nic_choice.hpp>

namespace stint::detail {

/// Sets `NCCL_IB_HCA` to the compute ports that are up, unless that would leave nothing out or
/// might be wrong. They are the whole host's, since NCCL also sends through the NICs of other GPUs.
inline environment transport_settings(const topology::host& host) {
  using enum topology::link_layer;
  const auto is_verbs_port = [](const topology::nic& port) {
    return (port.layer == infiniband || port.layer == roce) && port.is_active.has_value();
  };
  std::vector<std::string> listed;
  for (const auto* port : those_up(compute_ports(host))) {
    const auto& name = port->name;
    if (!is_verbs_port(*port) || name.empty() || name.find_first_of(",:") != npos) return {};
    listed.push_back(name + ':' + std::to_string(port->port));
  }
  constexpr std::size_t most_that_nccl_reads = 32;
  const bool is_all = std::ssize(listed) == std::ranges::count_if(host.nics, is_verbs_port);
  if (listed.empty() || is_all || listed.size() > most_that_nccl_reads) return {};
  // Without the `=`, mlx5_1 would match mlx5_10 too.
  return {{"NCCL_IB_HCA", '=' + joined_by(",", listed)}};
}

/// For a job on several hosts. Without an IMEX channel NCCL cannot use NVLink between them, and a
/// host that turned that off alone would still be counted in by its neighbours, and awaited.
inline void require_imex_channel(const topology::host& host, const topology::gpu& gpu,
                                 const environment& users) {
  const bool has_domain = gpu.fabric && !gpu.fabric->domain().empty();
  if (!has_domain || !host.imex_channels || !host.imex_channels->empty()) return;
  if (nccl_number(with_nccl_files(users), "NCCL_MNNVL_ENABLE") == 0) return;
  throw config_error{host.name +
                     " is in an NVLink domain, but this process has no IMEX channel in "
                     "/dev/nvidia-caps-imex-channels; give it one, or set NCCL_MNNVL_ENABLE=0 on "
                     "all hosts to use the slower network between them"};
}

}  // namespace stint::detail
