#pragma once

#include <pwd.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include <stint/core/environment.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/compute_ports.hpp>

namespace stint::detail {

/// As NCCL finds it, which is not by `HOME`.
inline std::string home_of_user() {
  passwd entry{};
  passwd* found = nullptr;
  std::string storage(std::size_t{1} << 14, '\0');
  ::getpwuid_r(::getuid(), &entry, storage.data(), storage.size(), &found);
  return found != nullptr ? found->pw_dir : "";
}

/// Adds what NCCL will read from its files, which yield to the environment.
inline environment with_nccl_files(environment variables,
                                   const std::string& systems = "/etc/nccl.conf") {
  const auto named = variables.text("NCCL_CONF_FILE");
  for (const auto& path : {named ? *named : home_of_user() + "/.nccl.conf", systems}) {
    std::ifstream file{path};
    for (std::string line; std::getline(file, line);) {
      const auto equals = line.find('=');
      if (line.starts_with('#') || equals == std::string::npos) continue;
      const auto name = line.substr(0, equals);
      if (!variables.variables().contains(name)) variables.set(name, line.substr(equals + 1));
    }
  }
  return variables;
}

/// The compute ports that are up, as `NCCL_IB_HCA` takes them. They are the whole host's, since
/// NCCL also sends through the NICs of other GPUs. Empty if the list would leave nothing out, or
/// cannot be vouched for.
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

inline environment transport_settings(const topology::host& host, const topology::gpu& gpu) {
  environment settings;
  if (const auto filter = compute_port_filter(host); !filter.empty()) {
    settings.set("NCCL_IB_HCA", filter);
  }
  // NCCL would fail to start, rather than fall back on the network.
  const bool has_domain = gpu.fabric && !gpu.fabric->domain().empty();
  if (has_domain && host.imex_channels && host.imex_channels->empty()) {
    settings.set("NCCL_MNNVL_ENABLE", "0");
  }
  return settings;
}

}  // namespace stint::detail
