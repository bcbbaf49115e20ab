#pragma once

#include <string>

#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/binding/nccl_variables.hpp>
#include <stint/topology/detail/binding/nic_choice.hpp>

namespace stint::detail {

/// The compute ports that are up, as `NCCL_IB_HCA` takes them. They are the whole host's, since
/// NCCL also sends through the NICs of other GPUs. Empty if the list would leave nothing out, or
/// might be wrong.
inline std::string compute_port_filter(const topology::host& host) {
  using enum topology::link_layer;
  const auto is_verbs_port = [](const topology::nic& port) {
    return (port.layer == infiniband || port.layer == roce) && port.is_active.has_value();
  };
  std::string list;
  std::size_t listed = 0;
  for (const auto* port : compute_ports(host)) {
    if (is_down(*port)) continue;
    const auto& name = port->name;
    if (!is_verbs_port(*port) || name.empty() || name.find_first_of(",:") != std::string::npos) {
      return {};
    }
    // Without the `=`, mlx5_1 would match mlx5_10 too.
    list += listed++ == 0 ? '=' : ',';
    list += name + ':' + std::to_string(port->port);
  }
  std::size_t present = 0;
  for (const auto& port : host.nics) present += is_verbs_port(port) ? 1U : 0U;
  constexpr std::size_t most_that_nccl_reads = 32;
  return listed < present && listed <= most_that_nccl_reads ? list : std::string{};
}

inline environment transport_settings(const topology::host& host) {
  environment settings;
  if (const auto filter = compute_port_filter(host); !filter.empty()) {
    settings.set("NCCL_IB_HCA", filter);
  }
  return settings;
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
