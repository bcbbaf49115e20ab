#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/detail/files/merge/host_merge.hpp>

namespace stint::detail::files {

[[noreturn]] inline void refuse(const std::string& first_file, const std::string& second_file,
                                const contradiction& about) {
  throw config_error{fmt::format("{} and {} disagree on {}: {} in the first, {} in the second",
                                 first_file, second_file, about.subject, about.first,
                                 about.second)};
}

/// What a host has in common with others of its make.
inline topology::host make_of(topology::host host) {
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

/// One host, as one file has it.
struct sighting {
  const fragment* file;
  std::size_t index = 0;
  bool is_of_its_make = false;  ///< The file is of another host like it.

  const topology::host& host() const { return file->content.hosts[index]; }

  std::optional<contradiction> merge_into(topology::host& whole) const {
    return is_of_its_make ? host_merge::apply(whole, make_of(host()))
                          : host_merge::apply(whole, host());
  }
};

/// One host, as all files have it.
struct machine {
  topology::host whole{};
  std::vector<sighting> sightings{};

  void add(const sighting& next) {
    if (sightings.empty()) {
      const auto name = whole.name;
      whole = next.is_of_its_make ? make_of(next.host()) : next.host();
      whole.name = name;
      whole.where = {};
    } else if (const auto found = next.merge_into(whole)) {
      blame(next, *found);
    }
    sightings.push_back(next);
  }

  bool accepts(const sighting& next) const {
    auto trial = whole;
    return !next.merge_into(trial);
  }

  bool has(origin from) const {
    return std::ranges::any_of(sightings, [&](auto& each) { return each.file->from == from; });
  }

 private:
  /// Replays the merge, to find the file with which `next` first stops fitting.
  [[noreturn]] void blame(const sighting& next, contradiction found) const {
    machine replay;
    for (const auto& each : sightings) {
      replay.add(each);
      if (!replay.accepts(next)) break;
    }
    found.subject += fmt::format(" of {}", whole.name.empty() ? "their host" : whole.name);
    refuse(replay.sightings.back().file->file, next.file->file, found);
  }
};

}  // namespace stint::detail::files
