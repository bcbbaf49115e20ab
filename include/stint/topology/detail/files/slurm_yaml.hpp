#pragma once

#include <fmt/format.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <initializer_list>
#include <map>
#include <sstream>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include <stint/topology/detail/files/slurm_conf.hpp>
#include <stint/topology/detail/files/source.hpp>

// Reads Slurm's `topology.yaml`: first as YAML within limits, then as switches and blocks.
namespace stint::detail::files {

inline constexpr std::size_t max_yaml_mebibytes = 4;

inline std::size_t line_of(const YAML::Mark& mark) {
  return static_cast<std::size_t>(std::max(mark.line, 0)) + 1;
}

/// Refuses a document that is too deep, or too large with its aliases written out.
class yaml_limits final : public YAML::EventHandler {
 public:
  explicit yaml_limits(const source& in) : in_{&in} {}

  void OnDocumentStart(const YAML::Mark& /*mark*/) override { ++documents_; }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& /*mark*/, YAML::anchor_t anchor) override { sizes_[anchor] = 1; }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!sizes_.contains(anchor)) in_->fail(line_of(mark), "an alias refers to what contains it");
    grow(mark, sizes_[anchor]);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& value) override {
    sizes_[anchor] = value.size() + 1;
    grow(mark, value.size() + 1);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.emplace_back(anchor, size_);
    grow(mark, 1);
    if (std::cmp_greater(open_.size(), max_nesting)) in_->fail(line_of(mark), too_deep);
  }

  void OnSequenceEnd() override {
    sizes_[open_.back().first] = size_ - open_.back().second;
    open_.pop_back();
  }

  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value style) override {
    OnSequenceStart(mark, tag, anchor, style);
  }

  void OnMapEnd() override { OnSequenceEnd(); }

 private:
  void grow(const YAML::Mark& mark, std::size_t bytes) {
    if (documents_ > 1) in_->fail(line_of(mark), "a second document starts here; Slurm reads one");
    size_ += bytes;
    if (size_ <= max_yaml_mebibytes << 20U) return;
    in_->fail(line_of(mark), fmt::format("its aliases expand beyond the limit of {} MiB for YAML",
                                         max_yaml_mebibytes));
  }

  const source* in_;
  int documents_ = 0;
  std::size_t size_ = 0;
  std::vector<std::pair<YAML::anchor_t, std::size_t>> open_;
  std::map<YAML::anchor_t, std::size_t> sizes_;
};

inline YAML::Node parse_yaml(const source& in) try {
  limit_size(in.name(), in.text().size(), max_yaml_mebibytes, "YAML");
  const std::string text{in.text()};
  std::istringstream stream{text};
  YAML::Parser parser{stream};
  yaml_limits limits{in};
  if (parser.HandleNextDocument(limits)) parser.HandleNextDocument(limits);
  return YAML::Load(text);
} catch (const YAML::Exception& problem) {
  in.fail(line_of(problem.mark), "is not valid YAML: " + problem.msg);
}

/// Reads Slurm's `topology.yaml`, which may hold several trees and sets of blocks for different
/// partitions. Of those that share a host, the cluster's default is followed, or else the first.
class slurm_yaml_reader {
 public:
  static fragment read(const source& in) {
    slurm_yaml_reader reader{in};
    std::vector<settings> defaults;
    std::vector<settings> others;
    for (const auto& node : reader.list_in(parse_yaml(in), "the file")) {
      auto each = reader.settings_in(
          node, {"topology", "cluster_default", "tree", "block", "flat", "ring", "torus3d"});
      const auto flag = lowered(reader.text_in(each["cluster_default"]));
      (flag == "true" || flag == "yes" ? defaults : others).push_back(std::move(each));
    }
    for (auto& each : defaults) reader.add_topology(each);
    for (auto& each : others) reader.add_topology(each);
    return std::move(reader.topology_).finish();
  }

 private:
  using settings = std::map<std::string, YAML::Node>;
  using names = std::vector<std::string>;

  /// A switch or a block.
  struct group {
    std::size_t line;
    std::string name;
    names children, hosts;
  };

  explicit slurm_yaml_reader(const source& in) : in_{&in}, topology_{in} {}

  [[noreturn]] void fail(const YAML::Node& at, const std::string& cause) const {
    in_->fail(line_of(at.Mark()), cause);
  }

  YAML::Node list_in(const YAML::Node& node, const std::string& what) const {
    if (!node.IsNull() && !node.IsSequence()) {
      fail(node, what + " must be a list, whose entries start with a dash");
    }
    return node;
  }

  std::string text_in(const YAML::Node& node) const {
    if (!node.IsNull() && !node.IsScalar()) fail(node, "expected a single value");
    return node.IsNull() ? "" : node.Scalar();
  }

  settings settings_in(const YAML::Node& node, std::initializer_list<std::string_view> keys) const {
    if (!node.IsMap()) fail(node, fmt::format("expected keys such as {}:", *keys.begin()));
    settings found;
    for (const auto& entry : node) {
      const auto key = text_in(entry.first);
      const auto* const known = std::ranges::find(keys, normalised(key), normalised);
      if (known == keys.end()) {
        fail(entry.first,
             fmt::format("{} is none of the keys here: {}", quote(key), fmt::join(keys, ", ")));
      }
      if (!found.emplace(*known, entry.second).second) fail(entry.first, key + " is given twice");
    }
    return found;
  }

  names names_in(const YAML::Node& node) {
    std::string list = node.IsSequence() ? "" : text_in(node);
    for (const auto& each : node) list += text_in(each) + ",";
    return topology_.expand(line_of(node.Mark()), list);
  }

  /// False if an earlier topology of the same type has one of the hosts. Where an earlier one has
  /// other hosts, `prefix` keeps their names apart.
  bool admit(std::vector<group>& groups, std::unordered_set<std::string>& placed,
             const std::string& prefix) {
    bool overlaps = false;
    for (auto& each : groups) {
      for (const auto& host : each.hosts) {
        topology_.add_host(each.line, host);
        overlaps = overlaps || placed.contains(host);
      }
      if (placed.empty()) continue;
      each.name.insert(0, prefix);
      for (auto& child : each.children) child.insert(0, prefix);
    }
    if (overlaps) return false;
    for (const auto& each : groups) placed.insert(each.hosts.begin(), each.hosts.end());
    return true;
  }

  std::vector<group> groups_in(const YAML::Node& list,
                               std::initializer_list<std::string_view> keys) {
    const std::string name_key{*keys.begin()};
    std::vector<group> groups;
    for (const auto& node : list) {
      auto each = settings_in(node, keys);
      groups.push_back({line_of(node.Mark()), text_in(each[name_key]), names_in(each["children"]),
                        names_in(each["nodes"])});
    }
    return groups;
  }

  /// For a kind of topology that says nothing of switches or NVLink, so that only its hosts count.
  void add_hosts_in(const YAML::Node& node) {
    for (const auto& each : node) {
      if (node.IsSequence() || normalised(text_in(each.first)) != "nodes") {
        add_hosts_in(node.IsSequence() ? YAML::Node{each} : each.second);
        continue;
      }
      for (const auto& host : names_in(each.second)) topology_.add_host(line_of(node.Mark()), host);
    }
  }

  void add_topology(settings& entry) {
    add_hosts_in(entry["ring"]);
    add_hosts_in(entry["torus3d"]);
    const auto prefix = text_in(entry["topology"]).substr(0, 64) + "/";
    if (entry.contains("tree")) {
      auto tree = settings_in(entry["tree"], {"switches"});
      auto switches = groups_in(list_in(tree["switches"], "switches"),
                                {"switch", "children", "nodes", "link_speed"});
      if (!admit(switches, in_trees_, prefix)) switches.clear();
      for (const auto& each : switches) {
        topology_.add_switch(each.line, each.name, each.children, each.hosts);
      }
    }
    if (entry.contains("block")) {
      auto plan = settings_in(entry["block"], {"blocks", "block_sizes"});
      auto blocks = groups_in(list_in(plan["blocks"], "blocks"), {"block", "nodes"});
      if (!admit(blocks, in_blocks_, prefix)) return;
      for (const auto& each : blocks) topology_.add_block(each.line, each.name, each.hosts);
      for (const auto& size : list_in(plan["block_sizes"], "block_sizes")) {
        topology_.add_block_size(line_of(size.Mark()), text_in(size));
      }
    }
  }

  const source* in_;
  slurm_topology topology_;
  std::unordered_set<std::string> in_trees_, in_blocks_;
};

}  // namespace stint::detail::files
