#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/topology/detail/files/source.hpp>

// The syntax of what `ibnetdiscover` prints. All views are of the source's text.
namespace stint::detail::files::fabric {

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

}  // namespace stint::detail::files::fabric
