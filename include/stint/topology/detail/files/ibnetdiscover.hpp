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
  std::string_view peer_id;
  std::optional<double> gbit_per_s;
  bool has_no_lid;
  bool aggregates;  ///< Its other end describes itself as an aggregation node.
  const struct node* peer = nullptr;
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
  return {*port,      guid,
          peer,       rate_in(line.substr(line.rfind('"') + 1)),
          has_no_lid, contains(line, "Aggregation Node")};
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

inline bool is_from_the_factory(std::string_view description) {
  return contains(description, "Mellanox Technologies") || contains(description, "ConnectX") ||
         contains(description, "BlueField");
}

/// A managed switch describes itself as `MF0;leaf1:MQM9701/U1`.
inline std::string_view given_name_of(const node& record) {
  auto name = trimmed(record.description);
  if (name.starts_with("MF0;")) name = name.substr(4, name.rfind(':') - 4);
  return is_from_the_factory(name) ? "" : name;
}

/// Gives each switch a name of its own, and each cable the record at its other end.
inline void connect(const source& in, std::vector<node>& nodes) {
  std::unordered_map<std::string_view, const node*> by_id(nodes.size());
  std::unordered_map<std::string_view, int> uses;
  // These are neither hosts nor switches, so it does not matter if their records have been left
  // out.
  static const node aggregation_node{kind::aggregation_node, {}, {}};
  static const node router{kind::router, {}, {}};
  for (const auto& record : nodes) {
    if (record.is == kind::a_switch) ++uses[given_name_of(record)];
    if (by_id.emplace(record.id, &record).second) continue;
    in.fail_at(record.id, quote(record.id) + " has a second record here");
  }
  for (auto& record : nodes) {
    if (record.is == kind::a_switch) {
      const auto name = given_name_of(record);
      record.name = !name.empty() && uses[name] == 1 && !by_id.contains(name) ? name : record.id;
    } else if (record.is != kind::adapter) {
      continue;
    }
    for (auto& link : record.cables) {
      const auto found = by_id.find(link.peer_id);
      if (found == by_id.end() && !link.aggregates && !link.peer_id.starts_with("R-")) {
        in.fail_at(link.peer_id, quote(link.peer_id) + " has no record; is the file cut short?");
      }
      link.peer = link.aggregates ? &aggregation_node : &router;
      if (found != by_id.end()) link.peer = found->second;
    }
  }
}

inline topology::network_switch switch_of(const node& record) {
  topology::network_switch result{.name = std::string{record.name}};
  for (const auto& link : record.cables) {
    if (link.peer->is == kind::aggregation_node) result.aggregates = true;
    if (link.peer->is != kind::a_switch || link.peer == &record) continue;
    result.neighbours.emplace_back(link.peer->name);
    keep_least(result.gbit_per_s, link.gbit_per_s);
  }
  return result;
}

inline void add_ports(const node& adapter, std::string_view name,
                      std::vector<topology::nic>& nics) {
  topology::nic nic{.name = std::string{name}, .layer = topology::link_layer::infiniband};
  if (adapter.cables.empty()) nics.push_back(nic);
  for (const auto& link : adapter.cables) {
    nic.port = link.port;
    // Without a LID, it waits for a subnet manager.
    nic.is_active = !link.has_no_lid;
    nic.gbit_per_s = link.gbit_per_s;
    nic.guid = link.guid ? fmt::format("{:016x}", *link.guid) : "";
    nic.leaf_switch = link.peer->name;
    nics.push_back(nic);
  }
}

/// Only an adapter's description names its host, as in `n1 mlx5_0` or `n1 HCA-1`.
inline fragment read(const source& in) {
  auto nodes = nodes_in(in);
  connect(in, nodes);
  topology::cluster whole;
  std::unordered_map<std::string_view, std::size_t> host_index;
  const auto nics_of = [&](std::string_view host) -> std::vector<topology::nic>& {
    const bool is_a_name = !host.empty() && is_alphanumeric(host.front()) &&
                           !host.starts_with("HCA-") && !host.starts_with("localhost");
    if (!is_a_name) return whole.stray_nics;
    const auto [entry, is_new] = host_index.try_emplace(host, whole.hosts.size());
    if (is_new) whole.hosts.push_back({std::string{host}});
    return whole.hosts[entry->second].nics;
  };
  for (const auto& record : nodes) {
    if (record.is == kind::a_switch) whole.switches.push_back(switch_of(record));
    if (record.is != kind::adapter) continue;
    auto words = is_from_the_factory(record.description) ? "" : record.description;
    auto& nics = nics_of(take_word(words));
    add_ports(record, take_word(words), nics);
  }
  for (auto& host : whole.hosts) sort_devices(host);
  std::ranges::sort(whole.stray_nics, {}, &topology::nic::guid);
  return {in.name(), origin::fabric, std::move(whole)};
}

}  // namespace stint::detail::files::ibnetdiscover
