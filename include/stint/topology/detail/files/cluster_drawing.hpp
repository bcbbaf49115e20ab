#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include <stint/core/printable.hpp>
#include <stint/topology/detail/files/host_lines.hpp>
#include <stint/topology/hostlist.hpp>

namespace stint::detail::files {

/// Draws the two parts of `as_tree`: where the hosts stand, and the hardware of each kind of host.
class cluster_drawing {
 public:
  static std::string of(const topology::cluster& whole) {
    place root;
    std::vector<std::pair<std::string, names>> kinds;
    std::unordered_map<std::string, std::size_t> kind_index;
    std::size_t kind = 0;
    for (std::size_t i = 0; i < whole.hosts.size(); ++i) {
      const auto& host = whole.hosts[i];
      root.add(host);
      if (i == 0 || !read_alike(host, whole.hosts[i - 1])) {
        auto hardware = drawn(host_lines(host), "");
        kind = kind_index.try_emplace(hardware, kinds.size()).first->second;
        if (kind == kinds.size()) kinds.emplace_back(std::move(hardware), names{});
      }
      kinds[kind].second.push_back(host.name);
    }
    auto text = drawn(root.branches(), "");
    std::ranges::sort(kinds, {}, [](const auto& each) {
      return std::pair{-std::ssize(each.second), std::string_view{each.second.front()}};
    });
    for (std::size_t i = 0; i < std::min(kinds.size(), max_kinds); ++i) {
      text +=
          fmt::format("\nhardware of {}\n{}", printable(listed(kinds[i].second)), kinds[i].first);
    }
    if (kinds.size() > max_kinds) {
      text += fmt::format("\nand {} of host\n", counted(kinds.size() - max_kinds, "more kind"));
    }
    return text;
  }

 private:
  using names = std::vector<std::string>;

  static constexpr std::size_t max_kinds = 16;
  /// More siblings than this are folded, where they have the same shape.
  static constexpr std::size_t max_siblings = 12;
  static constexpr std::size_t max_list_length = 160;

  static std::string listed(const names& all) {
    auto list = all.size() == 1 ? all.front() : topology::compress_hostlist(all);
    if (list.size() > max_list_length) list.replace(max_list_length - 3, list.size(), "...");
    return list;
  }

  /// A switch or an NVLink domain.
  struct place {
    std::string kind{}, name{};
    std::vector<place> children{};
    std::map<std::string, std::size_t> child_index{};
    names hosts{};  ///< All that are below it.

    void add(const topology::host& host) {
      auto* at = this;
      const auto descend = [&](const char* its_kind, const std::string& its_name) {
        const auto entry = at->child_index.try_emplace(its_kind + its_name, at->children.size());
        if (entry.second) at->children.push_back({its_kind, its_name});
        at = &at->children[entry.first->second];
        at->hosts.push_back(host.name);
      };
      if (host.where.switches.empty()) descend("switch unknown", "");
      for (const auto& each : host.where.switches) descend("switch ", each);
      const auto& domain = host.where.nvlink_domain;
      descend(domain.empty() ? "NVLink domain unknown or none" : "NVLink domain ", domain);
    }

    std::string shape() const {
      names parts;
      for (const auto& each : children) parts.push_back(each.shape());
      std::ranges::sort(parts);
      auto text = kind + std::to_string(hosts.size());
      for (const auto& each : parts) text.append("(").append(each).append(")");
      return text;
    }

    branch line() const {
      auto text = fmt::format("{}{}: {}", kind, name, counted(hosts.size(), "host"));
      if (children.empty()) text.append(", ").append(listed(hosts));
      return {text, branches()};
    }

    std::vector<branch> branches() const {
      std::vector<std::pair<const place*, names>> shown;  // Each with the hosts folded into it.
      std::map<std::string, std::size_t> shapes;
      for (const auto& [key, index] : child_index) {
        const auto& each = children[index];
        const auto [entry, is_new] =
            shapes.try_emplace(children.size() > max_siblings ? each.shape() : key, shown.size());
        if (is_new) shown.emplace_back(&each, names{});
        auto& folded = shown[entry->second].second;
        if (!is_new) folded.insert(folded.end(), each.hosts.begin(), each.hosts.end());
      }
      std::vector<branch> lines;
      for (const auto& [each, folded] : shown) {
        lines.push_back(each->line());
        if (folded.empty()) continue;
        lines.push_back({fmt::format("{} more like it: {}, {}", folded.size() / each->hosts.size(),
                                     counted(folded.size(), "host"), listed(folded))});
      }
      return lines;
    }
  };

  static std::string drawn(const std::vector<branch>& lines, const std::string& indent) {
    std::string text;
    for (const auto& each : lines) {
      const bool is_last = &each == &lines.back();
      text.append(indent).append(is_last ? "└─ " : "├─ ").append(printable(each.text)).append("\n");
      if (!each.below.empty()) text += drawn(each.below, indent + (is_last ? "   " : "│  "));
    }
    return text;
  }
};

}  // namespace stint::detail::files
