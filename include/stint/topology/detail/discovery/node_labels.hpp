#pragma once

#include <algorithm>
#include <initializer_list>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/topology/cluster.hpp>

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

}  // namespace stint::detail
