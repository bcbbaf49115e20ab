#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include <stint/topology/detail/files/merge/host_merge.hpp>
#include <stint/topology/detail/files/merge/switch_tree.hpp>

namespace stint::detail::files {

using switches_by_name = std::map<std::string, topology::network_switch>;

/// Adds a switch, or merges it with its namesake. A cable that both list counts once.
inline void merge_switch(switches_by_name& all, topology::network_switch from) {
  std::ranges::sort(from.neighbours);
  const auto [entry, is_new] = all.try_emplace(from.name);
  auto& into = entry->second;
  if (is_new) {
    into = std::move(from);
    return;
  }
  std::vector<std::string> neighbours;
  std::ranges::set_union(into.neighbours, from.neighbours, std::back_inserter(neighbours));
  into.neighbours = std::move(neighbours);
  keep_least(into.gbit_per_s, from.gbit_per_s);
  into.aggregates = std::max(into.aggregates, from.aggregates);
}

/// The switches as all files of one origin have them, and each host's way down through them.
class network_view {
 public:
  origin from;
  switches_by_name switches;
  std::vector<std::vector<std::string>> paths;

  network_view(origin tool, const std::vector<fragment>& files,
               const std::vector<merged_host>& hosts)
      : from{tool} {
    for (const auto& file : files) {
      if (file.from == from) add_switches(file);
    }
    for (const auto& host : hosts) paths.push_back(stated_switches_of(host));
    if (from == origin::slurm || from == origin::fabric) fold_into_a_tree(hosts);
  }

  std::ptrdiff_t hosts_placed() const {
    return std::ranges::count_if(paths, [](const auto& path) { return !path.empty(); });
  }

 private:
  void add_switches(const fragment& file) {
    files_.append(files_.empty() ? "" : ", ").append(file.file);
    for (const auto& each : file.content.switches) {
      const auto* first = first_files_.try_emplace(each.name, &file).first->second;
      if (from == origin::slurm && first != &file) {
        const auto& children = switches.at(each.name).neighbours;
        if (children != each.neighbours) {
          throw_contradiction(
              first->file, file.file,
              {"the switches below " + each.name, listed(children), listed(each.neighbours)});
        }
      }
      merge_switch(switches, each);
    }
  }

  static std::string listed(const std::vector<std::string>& names) {
    return quote(joined_by(",", names));
  }

  /// A host's leaf switches by Slurm or the fabric, or its whole path by the other origins.
  std::vector<std::string> stated_switches_of(const merged_host& host) const {
    std::vector<std::string> names;
    if (from == origin::fabric) {
      for (const auto& nic : host.whole.nics) {
        if (first_files_.contains(nic.leaf_switch)) names.push_back(nic.leaf_switch);
      }
      return names;
    }
    const fragment* first = nullptr;
    for (const auto& record : host.records) {
      if (record.file->from != from || record.is_template) continue;
      const auto& stated =
          from == origin::slurm ? record.file->leaves[record.index] : record.host().where.switches;
      if (stated.empty()) continue;
      if (first && stated != names) {
        throw_contradiction(first->file, record.file->file,
                            {"the switches of " + host.whole.name, listed(names), listed(stated)});
      }
      first = record.file;
      names = stated;
    }
    return names;
  }

  void fold_into_a_tree(const std::vector<merged_host>& hosts) {
    switch_graph graph;
    std::unordered_map<std::string_view, std::size_t> index;
    for (const auto& [name, each] : switches) {
      index.emplace(name, graph.names.size());
      graph.names.push_back(name);
    }
    const auto indices_of = [&](const std::vector<std::string>& names) {
      indices found;
      for (const auto& name : names) found.push_back(index.at(name));
      sort_unique(found);
      return found;
    };
    graph.neighbours.resize(switches.size());
    for (const auto& [name, each] : switches) {
      const auto self = index.at(name);
      auto others = indices_of(each.neighbours);
      for (const auto other : others) {
        graph.neighbours[self].push_back(other);
        graph.neighbours[other].push_back(self);
      }
      if (from == origin::slurm) graph.children.push_back(std::move(others));
    }
    for (auto& each : graph.neighbours) sort_unique(each);
    for (std::size_t i = 0; i < hosts.size(); ++i) {
      if (graph.leaves_of_hosts.emplace_back(indices_of(paths[i])).size() > max_leaves_of_a_host) {
        throw config_error{fmt::format("{}: {} is on more than the limit of {} switches", files_,
                                       hosts[i].whole.name, max_leaves_of_a_host)};
      }
    }
    const switch_tree tree{graph, files_};
    for (std::size_t i = 0; i < hosts.size(); ++i)
      paths[i] = tree.path_from(graph.leaves_of_hosts[i]);
    if (from != origin::slurm) return;
    for (auto& [name, each] : switches) {
      each.neighbours.clear();
      for (const auto other : graph.neighbours[index.at(name)]) {
        each.neighbours.push_back(graph.names[other]);
      }
    }
  }

  std::string files_;
  std::unordered_map<std::string, const fragment*> first_files_;
};

/// Gives the hosts their paths, and returns the switches. Origins name the same switches
/// differently, so the one that places most hosts is followed, and the next only for the rest.
inline std::vector<topology::network_switch> merge_networks(const std::vector<fragment>& files,
                                                            std::vector<merged_host>& hosts) {
  std::vector<network_view> views;
  for (const auto from : {origin::fabric, origin::slurm, origin::kubernetes, origin::graph}) {
    if (std::ranges::count(files, from, &fragment::from) > 0)
      views.emplace_back(from, files, hosts);
  }
  std::ranges::sort(views, {}, [](const network_view& view) {
    return std::tuple{-view.hosts_placed(), view.from != origin::fabric, view.from};
  });
  switches_by_name all;
  for (auto& view : views) {
    // NICs refer to the fabric's switches.
    bool is_needed = all.empty() || view.from == origin::fabric;
    for (std::size_t i = 0; i < hosts.size(); ++i) {
      auto& path = hosts[i].whole.where.switches;
      if (!path.empty() || view.paths[i].empty()) continue;
      path = std::move(view.paths[i]);
      is_needed = true;
    }
    if (!is_needed) continue;
    all.merge(view.switches);
    for (auto& [name, each] : view.switches) merge_switch(all, std::move(each));
  }
  std::vector<topology::network_switch> switches;
  switches.reserve(all.size());
  for (auto& [name, each] : all) switches.push_back(std::move(each));
  return switches;
}

}  // namespace stint::detail::files
