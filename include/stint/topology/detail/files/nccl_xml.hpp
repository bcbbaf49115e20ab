#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <utility>

#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/detail/files/xml.hpp>

// Reads NCCL's XML, which `NCCL_TOPO_FILE` takes and `NCCL_TOPO_DUMP_FILE` gives.

namespace stint::detail::files::nccl_xml {

inline unsigned hexadecimal(const xml_file& xml, pugi::xml_node at, const char* key) {
  return xml.attribute<unsigned>(at, key, 16).value_or(0);
}

/// The `guid` of a <net> is the adapter's and not the port's, and so is left out.
inline bool add_ports(xml_file& xml, pugi::xml_node parent, const topology::pci_place& place,
                      pci_identity identity, topology::host& host) {
  const auto before = host.nics.size();
  for (const auto adapter : parent.children("nic")) {
    for (const auto net : adapter.children("net")) {
      // Only NCCL's sockets have port 0.
      const int port = xml.attribute<int>(net, "port").value_or(0);
      topology::nic nic{place, net.attribute("name").value(), std::max(port, 1),
                        identity.layer(port > 0)};
      if (const auto mbit = xml.attribute<int>(net, "speed"); mbit > 0)
        nic.gbit_per_s = *mbit / 1e3;
      xml.declare(net, fmt::format("port {} of {} {}", nic.port, nic.name, place.address));
      host.nics.push_back(std::move(nic));
    }
  }
  return host.nics.size() > before;
}

inline topology::gpu gpu_of(const xml_file& xml, pugi::xml_node element,
                            std::set<std::string>& nvswitches) {
  topology::gpu gpu{.compute_capability = xml.attribute<int>(element, "sm")};
  for (const auto link : element.children("nvlink")) {
    gpu.nvlinks = gpu.nvlinks.value_or(0) + xml.attribute<std::uint8_t>(link, "count").value_or(1);
    // A switch outside the host has no address here.
    const auto target = pci_address_in(text_at(link, "target"));
    const bool is_switch = hexadecimal(xml, link, "tclass") >> 8U == 0x0680;
    if (is_switch && target && !target->ends_with(":ff:ff.f")) nvswitches.insert(*target);
  }
  if (!element.child("c2c").empty()) gpu.has_c2c = true;
  return gpu;
}

inline void add_pci(xml_file& xml, pugi::xml_node pci, topology::pci_place place,
                    topology::host& host, std::set<std::string>& nvswitches) {
  place.address = xml.address(pci, "busid");
  const pci_identity identity{hexadecimal(xml, pci, "class") >> 8U, hexadecimal(xml, pci, "vendor"),
                              hexadecimal(xml, pci, "device")};
  if (!pci.child("pci").empty()) {
    place.bridges.push_back(place.address);
    for (const auto each : pci.children("pci")) add_pci(xml, each, place, host, nvswitches);
    return;
  }
  xml.declare(pci, place.address);
  if (identity.is_gpu() || !pci.child("gpu").empty()) {
    host.gpus.emplace_back(gpu_of(xml, pci.child("gpu"), nvswitches)).pci = place;
  } else if (!add_ports(xml, pci, place, identity, host)) {
    if (identity.is_nic()) host.nics.push_back({.pci = place, .layer = identity.layer(false)});
    if (identity.kind == 0) host.unclassified.push_back(place);
  }
}

inline fragment read(xml_file& xml) {
  const auto first = xml.root().child("cpu");
  if (!first) xml.fail(xml.root(), "<system> has no <cpu>, as NCCL's has");
  topology::host host;
  std::set<std::string> nvswitches;
  for (const auto cpu : xml.root().children("cpu")) {
    if (text_at(cpu, "host_hash") != text_at(first, "host_hash")) {
      xml.fail(cpu, "this <cpu> is another host's; dump the topology of a job on one host");
    }
    topology::pci_place place;
    // The kernel says -1 where it does not know.
    if (const auto id = xml.attribute<int>(cpu, "numaid"); id >= 0) {
      xml.declare(cpu, fmt::format("NUMA node {}", *id));
      host.numa_nodes.push_back({*id, xml.bits(cpu, "affinity")});
      place.numa_node = id;
    }
    add_ports(xml, cpu, place, {}, host);
    for (const auto each : cpu.children("pci")) add_pci(xml, each, place, host, nvswitches);
  }
  if (!nvswitches.empty()) host.nvswitches = static_cast<int>(nvswitches.size());
  return fragment_of_host(xml.name(), origin::nccl, std::move(host));
}

}  // namespace stint::detail::files::nccl_xml
