#pragma once

#include <fmt/core.h>

#include <fstream>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/core/environment.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/discovery/node_labels.hpp>
#include <stint/topology/detail/separated.hpp>

namespace stint::detail {

/// Parses `SLURM_TOPOLOGY_ADDR`, such as `spine.leaf1.n2` with the pattern `switch.switch.node`.
inline topology::location location_in_slurm(const environment& variables,
                                            std::vector<std::string>& unknowns) {
  const auto address = variables.text("SLURM_TOPOLOGY_ADDR");
  if (!address) return {};
  const auto pattern = variables.text("SLURM_TOPOLOGY_ADDR_PATTERN").value_or("");
  const auto note = [&](const std::string& cause) {
    unknowns.push_back(fmt::format("Slurm: SLURM_TOPOLOGY_ADDR '{}' {}", *address, cause));
    return topology::location{};
  };
  if (pattern == "node") return {};
  auto kinds = separated_by('.', pattern);
  const bool ends_in_node = kinds.back() == "node";
  kinds.pop_back();

  // A node's name may have dots too.
  const auto node = variables.text("SLURMD_NODENAME").value_or(separated_by('.', *address).back());
  if (!address->ends_with('.' + node)) return note(fmt::format("is not that of {}", node));
  const auto path = address->substr(0, address->size() - node.size() - 1);
  auto names = separated_by('.', path);
  if (!ends_in_node || names.size() < kinds.size() ||
      (kinds.back() != "switch" && kinds.back() != "block")) {
    return note(fmt::format("does not fit the pattern '{}'", pattern));
  }
  if (names.size() > kinds.size()) {
    if (kinds.size() > 1) {
      note("has dots in its names, which hide the upper levels; set STINT_SWITCHES to tell them");
    }
    names = {path};
    kinds.erase(kinds.begin(), kinds.end() - 1);
  }

  topology::location where;
  for (std::size_t level = 0; level < names.size(); ++level) {
    if (names[level].empty()) continue;
    if (kinds[level] == "block") where.nvlink_domain = names[level];
    if (kinds[level] == "switch") where.switches.push_back(names[level]);
  }
  return where;
}

/// Parses a Node's JSON, or lines of `key="value"` as the downward API writes them. `note` gives
/// the result for a text that is neither.
template <class Note>
topology::location location_in_labels(std::string text, Note note) {
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);

  if (const auto first = text.find_first_not_of(" \t\r\n");
      first < text.size() && text[first] == '{') {
    const auto labels = labels_of_node_object(text);
    return labels ? location_of_labels(*labels) : note(": it is not the JSON of one Node");
  }
  std::map<std::string, std::string> labels;
  int number = 0;
  for (const auto& line : separated_by('\n', text)) {
    ++number;
    if (line.empty() || line.starts_with('#')) continue;
    auto pair = separated_by('=', line);
    if (pair.size() != 2) return note(fmt::format(":{}: expected key=\"value\"", number));
    std::erase(pair[1], '"');
    labels[pair[0]] = pair[1];
  }
  return location_of_labels(labels);
}

inline topology::location location_in_label_file(const std::string& path,
                                                 std::vector<std::string>& unknowns) {
  const auto note = [&](const std::string& cause) {
    unknowns.push_back(fmt::format("STINT_NODE_LABELS: {}{}", path, cause));
    return topology::location{};
  };
  constexpr std::size_t limit = 2 << 20;  // More than the API server stores of one object.
  std::ifstream file{path};
  std::string text;
  for (char each = 0; text.size() <= limit && file.get(each);) text += each;
  if (text.size() > limit) return note(": it is larger than 2 MiB");
  if (!file.eof()) return note(": " + errno_text());
  return location_in_labels(std::move(text), note);
}

/// What Slurm, the file of labels and the caller's `known` location tell together.
inline topology::location scheduled_location(const environment& variables, topology::location known,
                                             std::vector<std::string>& unknowns) {
  if (const auto path = variables.text("STINT_NODE_LABELS")) {
    auto labelled = location_in_label_file(*path, unknowns);
    if (known.nvlink_domain.empty()) known.nvlink_domain = std::move(labelled.nvlink_domain);
    if (known.switches.empty()) known.switches = std::move(labelled.switches);
  }
  // A label can name a domain as the driver does, and Slurm's switches are those of its files.
  auto slurm = location_in_slurm(variables, unknowns);
  if (known.nvlink_domain.empty()) known.nvlink_domain = std::move(slurm.nvlink_domain);
  if (!slurm.switches.empty()) known.switches = std::move(slurm.switches);
  return known;
}

}  // namespace stint::detail
