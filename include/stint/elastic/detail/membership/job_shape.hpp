#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <vector>

#include <stint/elastic/detail/groups/group_plan.hpp>
#include <stint/elastic/rules.hpp>

namespace stint::detail {

/// The user's membership rules, with the world sizes and the waits that follow from them.
struct job_shape : membership_rules {
  /// Every legal world size is a multiple of this.
  int granule = granule_of(*this);

  /// Adds to the live fingerprint all that a job's processes must have in common: `more`, and those
  /// of the rules that decide who gets which rank.
  static job_shape of(const membership_rules& rules, stint::fingerprint more) {
    job_shape shape{rules};
    auto meshes = rules.overlays;
    meshes.insert(meshes.begin(), rules.axes);
    for (auto& text = more["mesh"]; const auto& mesh_axes : meshes) {
      for (const auto& [name, size] : mesh_axes) {
        text += (text.empty() ? "" : ",") + name + "=" +
                (size == axis::elastic ? "*" : std::to_string(size));
      }
    }
    for (const auto& [name, own] : rules.groups) more["group " + name] = settings_text(own);
    if (rules.placement == rank_order::hostname) more["placement"] = "hostname";
    if (!rules.confine.empty()) more["confine"] = rules.confine;
    if (rules.restart_processes) more["restart_processes"] = "on";
    shape.live_fingerprint.merge(more);
    return shape;
  }

  static int granule_of(const membership_rules& rules) {
    const auto step_of = [&](const std::vector<axis>& mesh_axes) {
      const bool stretches = std::ranges::count(mesh_axes, axis::elastic, &axis::size) > 0;
      return stretches ? fixed_size(mesh_axes) : rules.ranks;
    };
    int common = step_of(rules.axes);
    for (const auto& each : rules.overlays) common = std::lcm(common, step_of(each));
    return common;
  }

  /// The largest legal world that so many processes can form, or 0.
  int usable(std::size_t processes) const {
    int size = std::min(static_cast<int>(processes), ranks) / granule * granule;
    while (size > 0 && legal_size && !legal_size(size)) size -= granule;
    return size;
  }

  // The waits of a join phase. In a partition, their order lets a majority seal before anybody
  // gives up on its candidate, and lets members give up on a minority's before that can seal.
  seconds relay_wait() const { return heartbeat_timeout / 20; }
  seconds majority_wait() const { return heartbeat_timeout / 6; }
  seconds follower_wait() const { return heartbeat_timeout / 3; }
  seconds minority_wait() const { return heartbeat_timeout; }
  /// How long a cold start waits for further spares, after the last arrival.
  seconds spare_wait() const { return heartbeat_timeout / 2; }
};

}  // namespace stint::detail
