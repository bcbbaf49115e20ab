#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/detail/files/xml.hpp>

namespace stint::detail::files {

/// Reads NCCL's XML, which `NCCL_TOPO_FILE` takes and `NCCL_TOPO_DUMP_FILE` gives.
class nccl_reader {
 public:
  static fragment read(xml_file& xml) {
    nccl_reader reader{xml};
    if (!xml.root().child("cpu")) xml.fail(xml.root(), "<system> has no <cpu>, as NCCL's has");
    for (const auto each : xml.root().children("cpu")) reader.add_cpu(each);
    if (!reader.nvswitches_.empty()) {
      reader.host_.nvswitches = static_cast<int>(reader.nvswitches_.size());
    }
    return fragment_of_host(xml.name(), origin::nccl, std::move(reader.host_));
  }

 private:
  explicit nccl_reader(xml_file& xml) : xml_{&xml} {}

  unsigned hexadecimal(pugi::xml_node at, const char* key) const {
    return xml_->attribute<unsigned>(at, key, 16).value_or(0);
  }

  void add_cpu(pugi::xml_node cpu) {
    const auto first = xml_->root().child("cpu");
    if (std::string_view{cpu.attribute("host_hash").value()} !=
        first.attribute("host_hash").value()) {
      xml_->fail(cpu, "this <cpu> is another host's; dump the topology of a job on one host");
    }
    topology::pci_place place;
    // The kernel says -1 where it does not know.
    if (const auto id = xml_->attribute<int>(cpu, "numaid"); id >= 0) {
      xml_->declare(cpu, fmt::format("NUMA node {}", *id));
      host_.numa_nodes.push_back({*id, xml_->bits(cpu, "affinity")});
      place.numa_node = id;
    }
    add_ports(cpu, place, {});
    for (const auto each : cpu.children("pci")) add_pci(each, place);
  }

  void add_pci(pugi::xml_node pci, topology::pci_place place) {
    place.address = xml_->address(pci, "busid");
    const pci_identity identity{hexadecimal(pci, "class") >> 8U, hexadecimal(pci, "vendor"),
                                hexadecimal(pci, "device")};
    if (!pci.child("pci").empty()) {
      place.bridges.push_back(place.address);
      for (const auto each : pci.children("pci")) add_pci(each, place);
      return;
    }
    xml_->declare(pci, place.address);
    if (identity.is_gpu() || !pci.child("gpu").empty()) return add_gpu(pci.child("gpu"), place);
    if (add_ports(pci, place, identity)) return;
    if (identity.is_nic()) host_.nics.push_back({.pci = place, .layer = identity.layer(false)});
    if (identity.kind == 0) host_.unclassified.push_back(place);
  }

  void add_gpu(pugi::xml_node element, const topology::pci_place& place) {
    auto& gpu = host_.gpus.emplace_back(topology::gpu{place});
    gpu.compute_capability = xml_->attribute<int>(element, "sm");
    for (const auto link : element.children("nvlink")) {
      gpu.nvlinks =
          gpu.nvlinks.value_or(0) + xml_->attribute<std::uint8_t>(link, "count").value_or(1);
      // A switch outside the host has no address here.
      const auto target = pci_address_in(link.attribute("target").value());
      if (hexadecimal(link, "tclass") >> 8U == 0x0680 && target && !target->ends_with(":ff:ff.f")) {
        nvswitches_.insert(*target);
      }
    }
    if (!element.child("c2c").empty()) gpu.has_c2c = true;
  }

  /// The `guid` of a <net> is the adapter's and not the port's, and so is left out.
  bool add_ports(pugi::xml_node parent, const topology::pci_place& place, pci_identity identity) {
    const auto before = host_.nics.size();
    for (const auto adapter : parent.children("nic")) {
      for (const auto net : adapter.children("net")) {
        // Only NCCL's sockets have port 0.
        const int port = xml_->attribute<int>(net, "port").value_or(0);
        topology::nic nic{place, net.attribute("name").value(), std::max(port, 1),
                          identity.layer(port > 0)};
        if (const auto mbit = xml_->attribute<int>(net, "speed"); mbit > 0) {
          nic.gbit_per_s = *mbit / 1000.0;
        }
        xml_->declare(net, fmt::format("port {} of {} {}", nic.port, nic.name, place.address));
        host_.nics.push_back(std::move(nic));
      }
    }
    return host_.nics.size() > before;
  }

  xml_file* xml_;
  topology::host host_;
  std::set<std::string> nvswitches_;
};

}  // namespace stint::detail::files
