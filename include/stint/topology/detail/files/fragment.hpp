#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/topology/cluster.hpp>

namespace stint::detail::files {

using indices = std::vector<std::size_t>;
inline constexpr std::size_t no_index = std::numeric_limits<std::size_t>::max();
inline constexpr std::size_t max_switch_levels = 16;

/// The tool that wrote a file. Each tool has its own names for switches and NVLink domains. Where
/// several name one host or domain, the earliest in this list is followed.
enum class origin : std::uint8_t { slurm, kubernetes, graph, fabric, smi, hwloc, nccl };
inline constexpr std::size_t origin_count = 7;

/// The part of the cluster graph that one file describes.
struct fragment {
  std::string file;
  origin from = origin::graph;
  /// The hosts are in any order. A file of one host may leave its name empty. A switch of Slurm's
  /// lists only the switches below it.
  topology::cluster content{};
  /// From Slurm: for each host, the switches that list it.
  std::vector<std::vector<std::string>> leaves{};
  /// The hosts that the user gave as `HOSTLIST=FILE`.
  std::vector<std::string> owners{};
};

/// Keeps the lower of two measurements, of which either may be unknown.
template <class T>
void keep_least(std::optional<T>& into, const std::optional<T>& from) {
  if (!into || (from && *from < *into)) into = from;
}

inline void sort_devices(topology::host& host) {
  const auto by_address = [](const topology::pci_place& place) {
    return std::tuple<bool, std::size_t, const std::string&>{place.address.empty(),
                                                             place.address.size(), place.address};
  };
  // GPUs that were only counted have nothing but their position.
  if (!host.gpus.empty() && !host.gpus.back().pci.address.empty()) {
    std::ranges::sort(host.gpus, {}, [&](const auto& gpu) { return by_address(gpu.pci); });
  }
  std::ranges::sort(host.nics, {}, [&](const auto& nic) {
    return std::tuple_cat(by_address(nic.pci), std::tie(nic.name, nic.port, nic.guid));
  });
  std::ranges::sort(host.numa_nodes, {}, &topology::numa_node::id);
}

inline fragment fragment_of_host(const std::string& file, origin from, topology::host host) {
  sort_devices(host);
  fragment result{file, from};
  result.content.hosts.push_back(std::move(host));
  return result;
}

}  // namespace stint::detail::files
