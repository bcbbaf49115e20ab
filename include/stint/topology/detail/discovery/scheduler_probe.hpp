#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <initializer_list>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/core/environment.hpp>
#include <stint/topology/cluster.hpp>

// Where the scheduler says that a host stands: Kubernetes by labels, and Slurm by variables.
namespace stint::detail {

/// What operators and clouds put on a Kubernetes Node.
using node_labels = std::map<std::string, std::string>;

namespace labels {

using path = std::vector<std::string>;

inline std::string value_of(const node_labels& all, const std::string& key) {
  const auto found = all.find(key);
  return found == all.end() ? std::string{} : found->second;
}

inline path values_of(const node_labels& all, const std::string& prefix,
                      std::initializer_list<const char*> names) {
  path values;
  for (const char* name : names) values.push_back(value_of(all, prefix + name));
  std::erase(values, "");
  return values;
}

inline path numbered(const node_labels& all, const std::string& prefix, int tier) {
  for (path values;;) {
    auto value = value_of(all, prefix + std::to_string(tier++));
    if (value.empty()) return values;
    values.push_back(std::move(value));
  }
}

/// Prefixes each name with its parent's, for names that are unique only under their parent.
inline path qualified(path names) {
  for (std::size_t i = 1; i < names.size(); ++i) names[i] = names[i - 1] + '/' + names[i];
  return names;
}

inline path of_coreweave(const node_labels& all, const std::string& prefix) {
  auto names = values_of(all, prefix, {"fabric", "superpod", "leafgroup"});
  const auto hall = value_of(all, "node.coreweave.cloud/datahall");
  if (!hall.empty() && !value_of(all, prefix + "leafgroup").empty())
    names.back().insert(0, hall + '/');
  return qualified(std::move(names));
}

/// The third label, `host`, names a machine and no switch.
inline path of_gke(const node_labels& all) {
  return qualified(values_of(all, "cloud.google.com/gce-topology-", {"block", "subblock"}));
}

inline std::string nvlink_domain(const node_labels& all) {
  // The first is spelt as `nvlink_fabric::domain` is, so it agrees with what a driver reports.
  for (const char* key : {"nvidia.com/gpu.clique", "accelerator.topograph.run/domain",
                          "network.topology.nvidia.com/accelerator",
                          "ds.coreweave.com/nvlink.domain", "topology.k8s.aws/ultraserver-id"}) {
    auto domain = value_of(all, key);
    if (domain.starts_with("00000000-0000-0000-0000-000000000000")) return {};
    if (!domain.empty()) return domain;
  }
  // Only with these GPUs is a sub-block a rack of NVLink.
  if (!value_of(all, "cloud.google.com/gke-accelerator").starts_with("nvidia-gb")) return {};
  const auto blocks = of_gke(all);
  return blocks.size() == 2 ? blocks.back() : "";
}

/// Takes one family of labels only, since two families would name the same switch twice.
inline path switches(const node_labels& all) {
  auto names = numbered(all, "fabric.topograph.run/tier-", 0);
  std::ranges::reverse(names);
  if (names.empty()) {
    names = values_of(all, "network.topology.nvidia.com/",
                      {"core", "datacenter", "spine", "block", "leaf"});
  }
  if (names.empty()) names = of_coreweave(all, "ib.coreweave.cloud/");
  if (names.empty()) names = of_coreweave(all, "backend.coreweave.cloud/");
  if (names.empty()) names = of_gke(all);
  if (names.empty()) names = numbered(all, "topology.k8s.aws/network-node-layer-", 1);
  return names;
}

}  // namespace labels

inline topology::location location_of_labels(const node_labels& all) {
  return {labels::nvlink_domain(all), labels::switches(all)};
}

/// The labels in the JSON of one Kubernetes Node. No value for any other text.
inline std::optional<node_labels> labels_of_node_object(const std::string& text) {
  const auto node = nlohmann::json::parse(text, nullptr, false);
  if (!node.contains("metadata") || node.contains("items")) return std::nullopt;
  const auto& metadata = node["metadata"];
  node_labels labels;
  if (!metadata.contains("labels") || !metadata["labels"].is_object()) return labels;
  for (const auto& [key, value] : metadata["labels"].get_ref<const nlohmann::json::object_t&>()) {
    if (value.is_string()) labels[key] = value.get_ref<const std::string&>();
  }
  return labels;
}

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

  if (trimmed(text).starts_with('{')) {
    const auto labels = labels_of_node_object(text);
    return labels ? location_of_labels(*labels) : note(": it is not the JSON of one Node");
  }
  node_labels labels;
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
