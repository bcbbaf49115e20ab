#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/policy/rollback.hpp>
#include <stint/elastic/detail/agreements.hpp>
#include <stint/elastic/detail/membership/rendezvous/records.hpp>
#include <stint/elastic/detail/run_markers.hpp>

namespace stint::detail {

/// Knows which of a run's states have been abandoned, and so must never be restored.
///
/// There are two ways to abandon some. A *fork* is a restore that had to go back, and is noted
/// among the generation records. A *rollback* is asked for, and is stored beside the checkpoints.
/// It also has a marker, so that a restore needs the checkpoints' store only if there is a new one.
class timeline {
 public:
  timeline(any_store checkpoints, const any_store& rendezvous)
      : checkpoints_{std::move(checkpoints)}, markers_{rendezvous}, records_{rendezvous} {}

  /// As of the last `refresh` or `share`.
  const history& rollbacks() const { return rollbacks_.value(); }

  /// Reads the rollbacks, unless `markers` show that they are known.
  void refresh(const std::vector<std::string>& markers) {
    if (!rollbacks_ || std::ranges::count(markers, next_marker()) > 0) reload();
  }

  void reload() { rollbacks_ = history::of(checkpoints_); }

  /// Collective. Gives all ranks the coordinator's rollbacks.
  void share(control_group& ranks) { rollbacks_ = ranks.broadcast("rollbacks", rollbacks_); }

  /// The marker comes first: one without its rollback only costs a look at the store.
  void roll_back(rollback_point point) {
    markers_.add(next_marker());
    rollbacks_.value().add(checkpoints_, std::move(point));
  }

  /// Digests have differed in that generation, and last agreed after that step.
  void note_corruption(std::int64_t generation, std::int64_t step) const {
    markers_.add(fmt::format("damage-{}-{}", generation, step));
  }

  /// Memory has changed by itself just after this version was left, so that every copy up to it is
  /// sound, snapshots included.
  void note_corruption_after(version sound) const {
    markers_.add(fmt::format("damage-{}-{}{}", sound.generation, sound.step, exact));
  }

  /// The earliest such step that no rollback has dealt with.
  std::optional<std::int64_t> last_step_before_corruption(
      const std::vector<std::string>& markers) const {
    const auto found = open_corruptions(markers);
    if (found.empty()) return std::nullopt;
    return std::ranges::min(found, {}, [](const auto& each) { return each.first.step; }).first.step;
  }

  /// The same as a version, if all come from `note_corruption_after`.
  std::optional<version> last_version_before_corruption(
      const std::vector<std::string>& markers) const {
    const auto found = open_corruptions(markers);
    const auto is_exact = [](const auto& each) { return each.second; };
    if (found.empty() || !std::ranges::all_of(found, is_exact)) return std::nullopt;
    return std::ranges::min(found).first;
  }

  /// Collective. Whatever lies beyond `start` in some memory or folder never comes back.
  void fork(control_group& ranks, std::int64_t generation, version start) const {
    from_coordinator(ranks, "a fork", [&] {
      records_.record_fork(generation, start);
      return true;
    });
  }

  /// Collective.
  bool is_abandoned(control_group& ranks, version state) const {
    return rollbacks().abandons(state) ||
           from_coordinator(ranks, "forks", [&] { return records_.is_abandoned(state); });
  }

  /// Collective. Whether a checkpoint that is not abandoned `suits`. False if the store is down.
  bool has_checkpoint(control_group& ranks, const std::function<bool(version)>& suits) const {
    bool found = false;
    if (ranks.is_coordinator()) {
      ignoring_store_failure([&] {
        found = std::ranges::any_of(begun_checkpoints(checkpoints_), [&](version saved) {
          return suits(saved) && !rollbacks().abandons(saved) && is_complete(checkpoints_, saved) &&
                 !records_.is_abandoned(saved);
        });
      });
    }
    return ranks.any("a checkpoint", found);
  }

  /// The checkpoints that a rollback can go to, oldest first.
  std::vector<version> checkpoints() const {
    return lineage_of(live_checkpoints(checkpoints_, rollbacks()));
  }

 private:
  static constexpr const char* exact = "-exact";

  /// Each with whether it is exact.
  std::vector<std::pair<version, bool>> open_corruptions(
      const std::vector<std::string>& markers) const {
    std::vector<std::pair<version, bool>> found;
    for (const auto& each : run_markers::with_prefix(markers, "damage-")) {
      version at;
      std::istringstream parts{each};
      if (!(parts >> at.generation).ignore() || !(parts >> at.step)) continue;
      if (at.generation > rollbacks().last_generation())
        found.emplace_back(at, each.ends_with(exact));
    }
    return found;
  }

  std::string next_marker() const { return fmt::format("rollback-{:06}", rollbacks().files + 1); }

  any_store checkpoints_;
  run_markers markers_;
  generation_records records_;
  std::optional<history> rollbacks_;
};

}  // namespace stint::detail
