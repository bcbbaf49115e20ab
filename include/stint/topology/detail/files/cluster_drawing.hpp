#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include <stint/core/printable.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/host_fields.hpp>
#include <stint/topology/hostlist.hpp>

// Draws a cluster for `as_tree`. Serial numbers are left out, so equal hosts read alike.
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
  if (!gpu.fault.empty()) text += ", unusable: " + gpu.fault;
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
                    x.unclassified, x.fault);
  };
  const auto of_gpu = [](const topology::gpu& x) {
    return std::tie(x.pci, x.model, x.memory_bytes, x.nvlinks, x.fabric, x.fault);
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
  if (!host.fault.empty()) lines.push_back({"unusable: " + host.fault});
  for (const auto& each : host.unknowns) lines.push_back({"note: " + each});
  return lines;
}

using host_names = std::vector<std::string>;

inline std::string short_hostlist(const host_names& all) {
  constexpr std::size_t max_length = 160;
  auto list = all.size() == 1 ? all.front() : topology::compress_hostlist(all);
  if (list.size() > max_length) list.replace(max_length - 3, list.size(), "...");
  return list;
}

inline std::string drawn(const std::vector<branch>& lines, const std::string& indent = "") {
  std::string text;
  for (const auto& each : lines) {
    const bool is_last = &each == &lines.back();
    text.append(indent).append(is_last ? "└─ " : "├─ ").append(printable(each.text)).append("\n");
    if (!each.below.empty()) text += drawn(each.below, indent + (is_last ? "   " : "│  "));
  }
  return text;
}

/// A switch or an NVLink domain, with all that is below it.
struct network_place {
  std::string kind{};
  std::map<std::string, network_place> children{};  ///< By their kinds and names.
  host_names hosts{};

  void add(const topology::host& host) {
    auto* at = this;
    const auto descend = [&](const char* its_kind, const std::string& name) {
      at = &at->children[its_kind + name];
      at->kind = its_kind;
      at->hosts.push_back(host.name);
    };
    if (host.where.switches.empty()) descend("switch unknown", "");
    for (const auto& each : host.where.switches) descend("switch ", each);
    const auto& domain = host.where.nvlink_domain;
    descend(domain.empty() ? "NVLink domain unknown or none" : "NVLink domain ", domain);
  }

  std::string shape() const {
    std::vector<std::string> parts;
    parts.reserve(children.size());
    for (const auto& [title, each] : children) parts.push_back(each.shape());
    std::ranges::sort(parts);
    return fmt::format("{}{}({})", kind, hosts.size(), joined_by(",", parts));
  }

  /// Among many siblings, those that have the same shape are folded into one line.
  std::vector<branch> branches() const {
    constexpr std::size_t max_siblings = 12;
    std::map<std::string, std::string> first_of_shape;
    std::map<std::string, host_names> shown;  // Each with the hosts that are folded into it.
    for (const auto& [title, each] : children) {
      const auto key = children.size() > max_siblings ? each.shape() : title;
      const auto [first, is_new] = first_of_shape.try_emplace(key, title);
      auto& folded = shown[first->second];
      if (!is_new) folded.insert(folded.end(), each.hosts.begin(), each.hosts.end());
    }
    std::vector<branch> lines;
    for (const auto& [title, folded] : shown) {
      const auto& each = children.at(title);
      auto text = fmt::format("{}: {}", title, counted(each.hosts.size(), "host"));
      if (each.children.empty()) text.append(", ").append(short_hostlist(each.hosts));
      lines.push_back({text, each.branches()});
      if (folded.empty()) continue;
      lines.push_back({fmt::format("{} more like it: {}, {}", folded.size() / each.hosts.size(),
                                   counted(folded.size(), "host"), short_hostlist(folded))});
    }
    return lines;
  }
};

/// Draws the two parts of `as_tree`: where the hosts stand, and the hardware of each kind of host.
inline std::string drawing_of(const std::vector<topology::host>& hosts) {
  network_place root;
  std::unordered_map<std::string, host_names> by_hardware;
  host_names* alike = nullptr;
  for (std::size_t i = 0; i < hosts.size(); ++i) {
    root.add(hosts[i]);
    if (i == 0 || !read_alike(hosts[i], hosts[i - 1]))
      alike = &by_hardware[drawn(host_lines(hosts[i]))];
    alike->push_back(hosts[i].name);
  }
  std::vector<std::pair<std::string, host_names>> kinds{by_hardware.begin(), by_hardware.end()};
  std::ranges::sort(kinds, {}, [](const auto& each) {
    return std::pair{-std::ssize(each.second), std::string_view{each.second.front()}};
  });

  constexpr std::size_t max_kinds = 16;
  auto text = drawn(root.branches());
  for (std::size_t i = 0; i < std::min(kinds.size(), max_kinds); ++i) {
    const auto& [hardware, names] = kinds[i];
    text += fmt::format("\nhardware of {}\n{}", printable(short_hostlist(names)), hardware);
  }
  if (kinds.size() <= max_kinds) return text;
  return text + fmt::format("\nand {} of host\n", counted(kinds.size() - max_kinds, "more kind"));
}

}  // namespace stint::detail::files
