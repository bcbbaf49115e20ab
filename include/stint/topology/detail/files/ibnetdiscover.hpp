#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/detail/files/ibnetdiscover_records.hpp>

namespace stint::detail::files {

/// Reads the output of `ibnetdiscover`, which names hosts and switches only in their descriptions.
class fabric_reader {
 public:
  static fragment read(const source& in) {
    fabric_reader reader{in};
    reader.name_the_switches();
    for (const auto& node : reader.nodes_) {
      if (node.is == fabric::kind::a_switch) reader.add_switch(node);
      if (node.is == fabric::kind::adapter) reader.add_adapter(node);
    }
    for (auto& host : reader.result_.content.hosts) sort_devices(host);
    std::ranges::sort(reader.result_.content.stray_nics, {}, &topology::nic::guid);
    return std::move(reader.result_);
  }

 private:
  explicit fabric_reader(const source& in)
      : in_{&in}, nodes_{fabric::nodes_in(in)}, result_{in.name(), origin::fabric} {
    by_id_.reserve(nodes_.size());
    for (const auto& node : nodes_) {
      if (by_id_.emplace(node.id, &node).second) continue;
      in.fail_at(node.id, quote(node.id) + " has a second record here");
    }
  }

  static bool is_from_the_factory(std::string_view description) {
    return contains(description, "Mellanox Technologies") || contains(description, "ConnectX") ||
           contains(description, "BlueField");
  }

  /// A managed switch describes itself as `MF0;leaf1:MQM9701/U1`.
  static std::string_view given_name_of(const fabric::node& node) {
    auto name = trimmed(node.description);
    if (name.starts_with("MF0;")) name = name.substr(4, name.rfind(':') - 4);
    return is_from_the_factory(name) ? "" : name;
  }

  void name_the_switches() {
    std::unordered_map<std::string_view, int> uses;
    for (const auto& node : nodes_) {
      if (node.is == fabric::kind::a_switch) ++uses[given_name_of(node)];
    }
    for (auto& node : nodes_) {
      if (node.is != fabric::kind::a_switch) continue;
      const auto name = given_name_of(node);
      const bool is_its_own = !name.empty() && uses[name] == 1 && !by_id_.contains(name);
      node.name = is_its_own ? name : node.id;
    }
  }

  const fabric::node& peer_of(const fabric::cable& cable) const {
    if (const auto found = by_id_.find(cable.peer); found != by_id_.end()) return *found->second;
    in_->fail_at(cable.peer, quote(cable.peer) + " has no record; is the file cut short?");
  }

  void add_switch(const fabric::node& node) {
    topology::network_switch added{.name = std::string{node.name}};
    for (const auto& cable : node.cables) {
      const auto& peer = peer_of(cable);
      if (peer.is == fabric::kind::aggregation_node) added.aggregates = true;
      if (peer.is != fabric::kind::a_switch || &peer == &node) continue;
      added.neighbours.emplace_back(peer.name);
      keep_least(added.gbit_per_s, cable.gbit_per_s);
    }
    result_.content.switches.push_back(std::move(added));
  }

  std::vector<topology::nic>& nics_of(std::string_view host) {
    const bool is_a_name = !host.empty() && is_alphanumeric(host.front()) &&
                           !host.starts_with("HCA-") && !host.starts_with("localhost");
    if (!is_a_name) return result_.content.stray_nics;
    auto& hosts = result_.content.hosts;
    const auto [entry, is_new] = host_index_.try_emplace(host, hosts.size());
    if (is_new) hosts.push_back({std::string{host}});
    return hosts[entry->second].nics;
  }

  /// The description reads `n1 mlx5_0` or `n1 HCA-1`.
  void add_adapter(const fabric::node& node) {
    auto device = is_from_the_factory(node.description) ? "" : node.description;
    auto& nics = nics_of(take_word(device));
    topology::nic nic{.name = std::string{take_word(device)},
                      .layer = topology::link_layer::infiniband};
    if (node.cables.empty()) nics.push_back(nic);
    for (const auto& cable : node.cables) {
      const auto& peer = peer_of(cable);
      nic.port = cable.port;
      // Without a LID, it waits for a subnet manager.
      nic.is_active = !cable.has_no_lid;
      nic.gbit_per_s = cable.gbit_per_s;
      nic.guid = cable.guid ? fmt::format("{:016x}", *cable.guid) : "";
      nic.leaf_switch = peer.name;
      nics.push_back(nic);
    }
  }

  const source* in_;
  std::vector<fabric::node> nodes_;
  fragment result_;
  std::unordered_map<std::string_view, const fabric::node*> by_id_;
  std::unordered_map<std::string_view, std::size_t> host_index_;
};

}  // namespace stint::detail::files
