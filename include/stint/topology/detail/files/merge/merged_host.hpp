#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/detail/files/merge/host_merge.hpp>

namespace stint::detail::files {

[[noreturn]] inline void throw_contradiction(const std::string& first_file,
                                             const std::string& second_file,
                                             const contradiction& about) {
  throw config_error{fmt::format("{} and {} disagree on {}: {} in the first, {} in the second",
                                 first_file, second_file, about.subject, about.first,
                                 about.second)};
}

/// A host's hardware as a template for others: without its serial numbers, place or link states.
inline topology::host template_of(topology::host host) {
  host.where = {};
  host.tray = host.slot = std::nullopt;
  host.imex_channels = std::nullopt;
  for (auto& gpu : host.gpus) {
    gpu.uuid = "";
    gpu.fabric = std::nullopt;
  }
  for (auto& nic : host.nics) {
    nic.guid = nic.leaf_switch = "";
    nic.is_active = std::nullopt;
  }
  return host;
}

/// One file's description of one host.
struct host_record {
  const fragment* file;
  std::size_t index = 0;
  bool is_template = false;  ///< The file describes another host with the same hardware.

  const topology::host& host() const { return file->content.hosts[index]; }

  std::optional<contradiction> merge_into(topology::host& whole) const {
    return is_template ? host_merge::apply(whole, template_of(host()))
                       : host_merge::apply(whole, host());
  }
};

/// A host as it is merged from the records of all files.
struct merged_host {
  topology::host whole{};
  std::vector<host_record> records{};

  void add(const host_record& next) {
    if (records.empty()) {
      const auto name = whole.name;
      whole = next.is_template ? template_of(next.host()) : next.host();
      whole.name = name;
      whole.where = {};
    } else if (const auto found = next.merge_into(whole)) {
      find_contradicting_file(next, *found);
    }
    records.push_back(next);
  }

  bool accepts(const host_record& next) const {
    auto trial = whole;
    return !next.merge_into(trial);
  }

  bool has(origin from) const {
    return std::ranges::any_of(records, [&](auto& each) { return each.file->from == from; });
  }

 private:
  /// Replays the merge, to find the file with which `next` first stops fitting.
  [[noreturn]] void find_contradicting_file(const host_record& next, contradiction found) const {
    merged_host replay;
    for (const auto& each : records) {
      replay.add(each);
      if (!replay.accepts(next)) break;
    }
    found.subject += fmt::format(" of {}", whole.name.empty() ? "their host" : whole.name);
    throw_contradiction(replay.records.back().file->file, next.file->file, found);
  }
};

}  // namespace stint::detail::files
