#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/detail/files/source.hpp>

// Reads the output of `ibnetdiscover`. All views are of the source's text.
namespace stint::detail::files::ibnetdiscover {

/// `[1](e09d73030015b21e) "S-2c5eab0300c26480"[2] # lid 55 lmc 0 "leaf" lid 119 4xNDR`
struct cable {
  int port;
  std::optional<std::uint64_t> guid;
  std::string_view peer;
  std::optional<double> gbit_per_s;
  bool has_no_lid;
};

enum class kind : std::uint8_t { a_switch, adapter, aggregation_node, router };

/// `Ca 1 "H-e09d73030015b21e" # "n1 mlx5_0"`, and the lines after it.
struct node {
  kind is;
  std::string_view id;
  std::string_view description;
  std::vector<cable> cables{};
  std::string_view name{};  ///< A switch's, once it is known to be unique.
};

inline std::optional<kind> kind_named(std::string_view word) {
  const auto name = lowered(word.substr(0, 7));
  if (name == "switch") return kind::a_switch;
  if (name == "ca" || name == "hca") return kind::adapter;
  if (name == "rt") return kind::router;
  return std::nullopt;
}

/// Lines to skip: repeats of a record's facts, the headings of `--grouping`, and warnings.
inline bool is_ignored(std::string_view line) {
  const auto start = lowered(line.substr(0, 12));
  for (const char* word :
       {"#", "vendid=", "devid=", "sysimgguid=", "switchguid=", "caguid=", "rtguid=", "chassis",
        "non-chassis", "hostname:", "ibwarn:", "src/", "libibnetdisc"}) {
    if (start.starts_with(word)) return true;
  }
  return line.empty() || is_prompt(line);
}

/// A link's Gb/s as `ibstat` would give it, from a word such as `4xNDR`.
inline std::optional<double> rate_in(std::string_view words) {
  static const std::map<std::string, double> lane_rates{{"sdr", 2.5},  {"ddr", 5},   {"qdr", 10},
                                                        {"fdr10", 10}, {"fdr", 14},  {"edr", 25},
                                                        {"hdr", 50},   {"ndr", 100}, {"xdr", 200}};
  while (!words.empty()) {
    auto word = take_word(words);
    const auto width = integer_in<std::uint8_t>(take_until(word, 'x'));
    if (!width) continue;
    const auto lane = lane_rates.find(lowered(word));
    if (lane != lane_rates.end()) return *width * lane->second;
  }
  return std::nullopt;
}

/// Takes all up to the end of the first quoted word.
inline std::string_view take_id(const source& in, std::string_view& line) {
  const auto whole = line;
  take_until(line, '"');
  if (!contains(line, "\"") || line.starts_with('"')) {
    in.fail_at(whole, "expected a node in quotes, such as \"S-2c5eab0300b87b40\"");
  }
  return take_until(line, '"');
}

inline cable cable_in(const source& in, std::string_view line) {
  auto own = line.substr(1, line.find('"') - 1);
  const auto port = integer_in<std::uint8_t>(take_until(own, ']'));
  if (!port) in.fail_at(line, "expected a port such as [12], but found " + quote(line));
  take_until(own, '(');
  const auto guid = integer_in<std::uint64_t>(take_until(own, ')'), 16);
  const auto peer = take_id(in, line);
  const bool has_no_lid = contains(line.substr(0, line.find('"')), "lid 0 ");
  return {*port, guid, peer, rate_in(line.substr(line.rfind('"') + 1)), has_no_lid};
}

inline std::vector<node> nodes_in(const source& in) {
  std::vector<node> nodes;
  for (auto rest = in.text(); !rest.empty();) {
    const auto line = trimmed(take_until(rest, '\n'));
    auto words = line;
    if (line.starts_with('[') && line.size() > 1 && is_digit(line[1])) {
      if (nodes.empty()) in.fail_at(line, "a port comes before any Switch or Ca");
      nodes.back().cables.push_back(cable_in(in, line));
    } else if (const auto is = kind_named(take_word(words))) {
      const auto id = take_id(in, words);
      take_until(words, '"');
      const auto description = words.substr(0, words.rfind('"'));
      const bool aggregates = is == kind::adapter && contains(description, "Aggregation Node");
      nodes.push_back({aggregates ? kind::aggregation_node : *is, id, description});
    } else if (!is_ignored(line)) {
      in.fail_at(line, "expected a Switch, a Ca or a [port], but found " + quote(line));
    }
  }
  if (nodes.empty()) in.fail(1, "has no Switch and no Ca");
  return nodes;
}

/// Makes hosts and switches of the records, which name them only in their descriptions.
class reader {
 public:
  static fragment read(const source& in) {
    reader fabric{in};
    fabric.name_the_switches();
    for (const auto& record : fabric.nodes_) {
      if (record.is == kind::a_switch) fabric.add_switch(record);
      if (record.is == kind::adapter) fabric.add_adapter(record);
    }
    for (auto& host : fabric.result_.content.hosts) sort_devices(host);
    std::ranges::sort(fabric.result_.content.stray_nics, {}, &topology::nic::guid);
    return std::move(fabric.result_);
  }

 private:
  explicit reader(const source& in)
      : in_{&in}, nodes_{nodes_in(in)}, result_{in.name(), origin::fabric} {
    by_id_.reserve(nodes_.size());
    for (const auto& record : nodes_) {
      if (by_id_.emplace(record.id, &record).second) continue;
      in.fail_at(record.id, quote(record.id) + " has a second record here");
    }
  }

  static bool is_from_the_factory(std::string_view description) {
    return contains(description, "Mellanox Technologies") || contains(description, "ConnectX") ||
           contains(description, "BlueField");
  }

  /// A managed switch describes itself as `MF0;leaf1:MQM9701/U1`.
  static std::string_view given_name_of(const node& record) {
    auto name = trimmed(record.description);
    if (name.starts_with("MF0;")) name = name.substr(4, name.rfind(':') - 4);
    return is_from_the_factory(name) ? "" : name;
  }

  void name_the_switches() {
    std::unordered_map<std::string_view, int> uses;
    for (const auto& record : nodes_) {
      if (record.is == kind::a_switch) ++uses[given_name_of(record)];
    }
    for (auto& record : nodes_) {
      if (record.is != kind::a_switch) continue;
      const auto name = given_name_of(record);
      const bool is_its_own = !name.empty() && uses[name] == 1 && !by_id_.contains(name);
      record.name = is_its_own ? name : record.id;
    }
  }

  const node& peer_of(const cable& link) const {
    if (const auto found = by_id_.find(link.peer); found != by_id_.end()) return *found->second;
    in_->fail_at(link.peer, quote(link.peer) + " has no record; is the file cut short?");
  }

  void add_switch(const node& record) {
    topology::network_switch added{.name = std::string{record.name}};
    for (const auto& link : record.cables) {
      const auto& peer = peer_of(link);
      if (peer.is == kind::aggregation_node) added.aggregates = true;
      if (peer.is != kind::a_switch || &peer == &record) continue;
      added.neighbours.emplace_back(peer.name);
      keep_least(added.gbit_per_s, link.gbit_per_s);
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
  void add_adapter(const node& record) {
    auto device = is_from_the_factory(record.description) ? "" : record.description;
    auto& nics = nics_of(take_word(device));
    topology::nic nic{.name = std::string{take_word(device)},
                      .layer = topology::link_layer::infiniband};
    if (record.cables.empty()) nics.push_back(nic);
    for (const auto& link : record.cables) {
      const auto& peer = peer_of(link);
      nic.port = link.port;
      // Without a LID, it waits for a subnet manager.
      nic.is_active = !link.has_no_lid;
      nic.gbit_per_s = link.gbit_per_s;
      nic.guid = link.guid ? fmt::format("{:016x}", *link.guid) : "";
      nic.leaf_switch = peer.name;
      nics.push_back(nic);
    }
  }

  const source* in_;
  std::vector<node> nodes_;
  fragment result_;
  std::unordered_map<std::string_view, const node*> by_id_;
  std::unordered_map<std::string_view, std::size_t> host_index_;
};

}  // namespace stint::detail::files::ibnetdiscover
