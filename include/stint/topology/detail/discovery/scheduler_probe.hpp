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
#include <stint/core/environment.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/separated.hpp>

// Where the scheduler says that a host stands: Kubernetes by labels, and Slurm by variables.
namespace stint::detail {

/// Reads a host's location from the labels that operators and clouds put on a Kubernetes Node.
class node_labels {
 public:
  explicit node_labels(const std::map<std::string, std::string>& labels) : labels_{&labels} {}

  std::string nvlink_domain() const {
    // The first is spelt as `nvlink_fabric::domain` is, so it agrees with what a driver reports.
    for (const char* key : {"nvidia.com/gpu.clique", "accelerator.topograph.run/domain",
                            "network.topology.nvidia.com/accelerator",
                            "ds.coreweave.com/nvlink.domain", "topology.k8s.aws/ultraserver-id"}) {
      auto domain = value_of(key);
      if (domain.starts_with("00000000-0000-0000-0000-000000000000")) return {};
      if (!domain.empty()) return domain;
    }
    // Only with these GPUs is a sub-block a rack of NVLink.
    if (value_of("cloud.google.com/gke-accelerator").starts_with("nvidia-gb")) {
      if (const auto path = of_gke(); path.size() == 2) return path.back();
    }
    return {};
  }

  /// Takes one family of labels only, since two families would name the same switch twice.
  std::vector<std::string> switches() const {
    auto path = numbered("fabric.topograph.run/tier-", 0);
    std::ranges::reverse(path);
    if (path.empty()) {
      path = values_of("network.topology.nvidia.com/",
                       {"core", "datacenter", "spine", "block", "leaf"});
    }
    if (path.empty()) path = of_coreweave("ib.coreweave.cloud/");
    if (path.empty()) path = of_coreweave("backend.coreweave.cloud/");
    if (path.empty()) path = of_gke();
    if (path.empty()) path = numbered("topology.k8s.aws/network-node-layer-", 1);
    return path;
  }

 private:
  std::string value_of(const std::string& key) const {
    const auto found = labels_->find(key);
    return found == labels_->end() ? std::string{} : found->second;
  }

  std::vector<std::string> values_of(const std::string& prefix,
                                     std::initializer_list<const char*> names) const {
    std::vector<std::string> values;
    for (const char* name : names) {
      if (auto value = value_of(prefix + name); !value.empty()) values.push_back(std::move(value));
    }
    return values;
  }

  std::vector<std::string> numbered(const std::string& prefix, int first) const {
    std::vector<std::string> values;
    for (int tier = first;; ++tier) {
      auto value = value_of(prefix + std::to_string(tier));
      if (value.empty()) return values;
      values.push_back(std::move(value));
    }
  }

  /// Prefixes each name with its parent's, for names that are unique only under their parent.
  static std::vector<std::string> qualified(std::vector<std::string> path) {
    for (std::size_t i = 1; i < path.size(); ++i) path[i] = path[i - 1] + '/' + path[i];
    return path;
  }

  std::vector<std::string> of_coreweave(const std::string& prefix) const {
    auto path = values_of(prefix, {"fabric", "superpod", "leafgroup"});
    const auto hall = value_of("node.coreweave.cloud/datahall");
    if (!hall.empty() && !value_of(prefix + "leafgroup").empty()) {
      path.back() = hall + '/' + path.back();
    }
    return qualified(std::move(path));
  }

  /// The third label, `host`, names a machine and no switch.
  std::vector<std::string> of_gke() const {
    return qualified(values_of("cloud.google.com/gce-topology-", {"block", "subblock"}));
  }

  const std::map<std::string, std::string>* labels_;
};

inline topology::location location_of_labels(const std::map<std::string, std::string>& labels) {
  const node_labels node{labels};
  return {.nvlink_domain = node.nvlink_domain(), .switches = node.switches()};
}

/// The labels in the JSON of one Kubernetes Node. No value for any other text.
inline std::optional<std::map<std::string, std::string>> labels_of_node_object(
    const std::string& text) {
  const auto node = nlohmann::json::parse(text, nullptr, false);
  if (!node.contains("metadata") || node.contains("items")) return std::nullopt;
  const auto& metadata = node["metadata"];
  std::map<std::string, std::string> labels;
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
