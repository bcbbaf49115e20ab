#pragma once

#include <algorithm>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include <stint/topology/detail/files/merge/domain_merge.hpp>
#include <stint/topology/detail/files/merge/host_matching.hpp>
#include <stint/topology/detail/files/merge/network_merge.hpp>

namespace stint::detail::files {

/// Avoids counting a port twice, where nothing pairs the fabric's ports with the PCI tree's.
inline void drop_unpaired_ports(merged_host& host) {
  auto& nics = host.whole.nics;
  const auto has_no_address = [](const topology::nic& nic) { return nic.pci.address.empty(); };
  if (!host.has(origin::fabric) || std::ranges::none_of(nics, has_no_address)) return;
  const auto dropped = std::erase_if(nics, [&](const topology::nic& nic) {
    return nic.layer == topology::link_layer::infiniband && nic.guid.empty() &&
           !has_no_address(nic);
  });
  if (dropped == 0) return;
  host.whole.unknowns.emplace_back(
      "no GUID or name pairs its InfiniBand ports on the fabric with those in its PCI tree");
}

/// Gives the fabric's unowned ports to the hosts that show their GUIDs, and returns the rest.
inline std::vector<topology::nic> stray_nics_of(const std::vector<fragment>& files,
                                                std::vector<merged_host>& hosts) {
  std::vector<topology::nic> strays;
  std::unordered_map<std::string, std::size_t> by_guid;
  for (const auto& file : files) {
    for (const auto& nic : file.content.stray_nics) {
      if (nic.guid.empty() || by_guid.emplace(nic.guid, strays.size()).second)
        strays.push_back(nic);
    }
  }
  std::unordered_set<std::string> owned;
  for (auto& host : hosts) {
    for (auto& nic : host.whole.nics) {
      const auto stray = by_guid.find(nic.guid);
      if (stray == by_guid.end()) continue;
      nic.leaf_switch = strays[stray->second].leaf_switch;
      if (!nic.gbit_per_s) nic.gbit_per_s = strays[stray->second].gbit_per_s;
      owned.insert(nic.guid);
    }
  }
  std::erase_if(strays, [&](const topology::nic& nic) { return owned.contains(nic.guid); });
  return strays;
}

/// Merges files into one cluster, by the rules in docs/topology/topology-files.md, whatever their
/// order.
inline topology::cluster merge(std::vector<fragment> files) {
  std::ranges::sort(
      files, {}, [](const fragment& each) { return std::tie(each.from, each.file, each.owners); });
  auto hosts = hosts_in(files);
  topology::cluster whole{.stray_nics = stray_nics_of(files, hosts)};
  domain_merge::apply(hosts);
  whole.switches = merge_networks(files, hosts);
  for (const auto& file : files) {
    const auto& sizes = file.content.block_sizes;
    whole.block_sizes.insert(whole.block_sizes.end(), sizes.begin(), sizes.end());
  }
  sort_unique(whole.block_sizes);

  std::vector<topology::host*> by_name;
  by_name.reserve(hosts.size());
  for (auto& each : hosts) {
    drop_unpaired_ports(each);
    by_name.push_back(&each.whole);
  }
  std::ranges::sort(by_name, {}, &topology::host::name);
  whole.hosts.reserve(hosts.size());
  for (auto* each : by_name) whole.hosts.push_back(std::move(*each));
  return whole;
}

}  // namespace stint::detail::files
