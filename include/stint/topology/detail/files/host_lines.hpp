#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/files/link_layer_names.hpp>

// Describes a host's hardware for `as_tree`. Serial numbers are left out, so equal hosts read
// alike.
namespace stint::detail::files {

/// A line of the tree, and those indented under it.
struct branch {
  std::string text;
  std::vector<branch> below{};
};

inline std::string counted(std::size_t count, const char* noun, const char* plural = "s") {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : plural);
}

inline std::string counted(std::optional<int> count, const char* noun) {
  return count ? counted(static_cast<std::size_t>(*count), noun) : std::string{noun} + "s unknown";
}

inline std::string memory_text(std::optional<std::uint64_t> bytes) {
  return bytes ? std::to_string(((*bytes >> 29U) + 1) / 2) + " GiB" : "memory unknown";
}

inline std::string cpus_text(const std::vector<int>& cpus) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < cpus.size(); first = ++last) {
    while (last + 1 < cpus.size() && cpus[last + 1] == std::int64_t{cpus[last]} + 1) ++last;
    text.append(first == 0 ? "CPUs " : ",").append(std::to_string(cpus[first]));
    if (last > first) text.append("-").append(std::to_string(cpus[last]));
  }
  return text.empty() ? "no CPUs listed" : text;
}

inline std::string address_text(const topology::pci_place& place) {
  return place.address.empty() ? "" : " at " + place.address;
}

inline std::string gpu_text(const topology::gpu& gpu) {
  auto text =
      fmt::format("GPU{}: {}, {}", address_text(gpu.pci),
                  gpu.model.empty() ? "model unknown" : gpu.model, memory_text(gpu.memory_bytes));
  if (gpu.nvlinks) text.append(", ").append(counted(gpu.nvlinks, "NVLink"));
  if (gpu.fabric && !gpu.fabric->is_complete) text += ", fabric not ready";
  if (gpu.fabric && gpu.fabric->is_healthy == false) text += ", fabric unhealthy";
  return text;
}

inline std::string nic_text(const topology::nic& nic) {
  return fmt::format("NIC{}{}{}{}: {}, {}{}", nic.name.empty() ? "" : " ", nic.name,
                     nic.port == 1 ? "" : fmt::format(" port {}", nic.port), address_text(nic.pci),
                     nic.layer == topology::link_layer::unknown ? "link layer unknown"
                                                                : link_layer_name(nic.layer),
                     nic.gbit_per_s ? fmt::format("{:g} Gb/s", *nic.gbit_per_s) : "rate unknown",
                     nic.is_active == false ? ", down" : "");
}

/// The NUMA nodes that have CPUs or devices, each with its devices.
inline void add_numa_lines(const topology::host& host, std::vector<branch>& lines) {
  std::map<std::optional<int>, std::vector<branch>> devices;
  for (const auto& each : host.gpus) devices[each.pci.numa_node].push_back({gpu_text(each)});
  for (const auto& each : host.nics) devices[each.pci.numa_node].push_back({nic_text(each)});
  for (const auto& each : host.unclassified) {
    devices[each.numa_node].push_back({fmt::format("device{}: kind unknown", address_text(each))});
  }
  std::size_t others = 0;
  for (const auto& node : host.numa_nodes) {
    if (node.cpus.empty() && !devices.contains(node.id)) {
      ++others;
      continue;
    }
    lines.push_back({fmt::format("NUMA node {}: {}, {}", node.id, cpus_text(node.cpus),
                                 memory_text(node.memory_bytes)),
                     std::move(devices[node.id])});
    devices.erase(node.id);
  }
  if (others > 0) lines.push_back({counted(others, "NUMA node") + " without CPUs"});
  for (auto& [id, below] : devices) {
    lines.push_back(
        {id ? fmt::format("NUMA node {}", *id) : "NUMA node unknown", std::move(below)});
  }
}

/// Whether two hosts are sure to have the same lines. It is much cheaper than writing them.
inline bool read_alike(const topology::host& a, const topology::host& b) {
  const auto of_host = [](const topology::host& x) {
    return std::tie(x.packages, x.cores, x.hardware_threads, x.numa_nodes, x.nvswitches, x.unknowns,
                    x.unclassified);
  };
  const auto of_gpu = [](const topology::gpu& x) {
    return std::tie(x.pci, x.model, x.memory_bytes, x.nvlinks, x.fabric);
  };
  const auto of_nic = [](const topology::nic& x) {
    return std::tie(x.pci, x.name, x.port, x.layer, x.is_active, x.gbit_per_s);
  };
  return of_host(a) == of_host(b) && std::ranges::equal(a.gpus, b.gpus, {}, of_gpu, of_gpu) &&
         std::ranges::equal(a.nics, b.nics, {}, of_nic, of_nic);
}

inline std::vector<branch> host_lines(const topology::host& host) {
  std::vector<branch> lines;
  if (host.packages || host.cores || host.hardware_threads) {
    lines.push_back(
        {fmt::format("{}, {}, {}", counted(host.packages, "package"), counted(host.cores, "core"),
                     counted(host.hardware_threads, "hardware thread"))});
  }
  add_numa_lines(host, lines);
  if (const int count = host.nvswitches.value_or(0); count > 0) {
    lines.push_back({counted(static_cast<std::size_t>(count), "NVSwitch", "es")});
  }
  if (lines.empty()) lines.push_back({"unknown"});
  for (const auto& each : host.unknowns) lines.push_back({"note: " + each});
  return lines;
}

}  // namespace stint::detail::files
