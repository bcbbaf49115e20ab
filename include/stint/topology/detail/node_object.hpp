#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace stint::detail {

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
