#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/names.hpp>
#include <stint/core/detail/json.hpp>

namespace stint::detail {

/// A rollback or a fork: what the generations up to `through` made after `to` no longer counts.
struct rollback_point {
  std::int64_t through = 0;
  version to{};
  std::vector<flat_range> skipped{};  ///< The samples that are skipped from here on, in order.
  int replaces = 0;                   ///< How many of the points before it no longer hold.
  int format = 1;
};

template <class Io>
void fields(Io io, rollback_point& point) {
  io("format", point.format);
  if (point.format != rollback_point{}.format) return;
  io("through_generation", point.through);
  fields(io, point.to);
  io("skipped", point.skipped);
  io("replaces", point.replaces);
}

/// Adds a range to sorted ranges, and joins those that touch.
inline std::vector<flat_range> with_range(std::vector<flat_range> ranges, flat_range more) {
  if (more.begin < 0 || more.end < more.begin || more.end > INT64_MAX / 2) {
    throw config_error{fmt::format("{} to {} is no range of samples", more.begin, more.end)};
  }
  if (more.begin == more.end) return ranges;
  std::erase_if(ranges, [&](flat_range each) {
    if (each.end < more.begin || each.begin > more.end) return false;
    more = {std::min(each.begin, more.begin), std::max(each.end, more.end)};
    return true;
  });
  ranges.insert(std::ranges::lower_bound(ranges, more.begin, {}, &flat_range::begin), more);
  return ranges;
}

/// The file that marks a checkpoint which cannot be resumed rightly without the run's history: a
/// rollback may have abandoned it, or it leaves out samples.
inline std::string history_note_key(version at) {
  return key_below(checkpoint_key(at), "needs-history");
}

/// A run's rollbacks and forks, from which loading and retention learn which checkpoints still
/// count. Each is a file beside the checkpoints, and is never changed or deleted.
struct history {
  std::vector<rollback_point> points{};  ///< Without those that were replaced.
  int files = 0;

  static history of(const any_store& run) {
    history found;
    for (const auto& name : run.list(checkpoints_folder)) {
      if (name.starts_with("history-")) found.read_next(run);
    }
    return found;
  }

  bool abandons(version state) const {
    return std::ranges::any_of(points, [&](const rollback_point& each) {
      return state.generation <= each.through && state > each.to;
    });
  }

  std::vector<flat_range> skipped_in(std::int64_t generation) const {
    std::vector<flat_range> ranges;
    for (const auto& each : points) {
      if (each.through < generation) ranges = each.skipped;
    }
    return ranges;
  }

  std::int64_t last_generation() const { return points.empty() ? 0 : points.back().through; }

  /// Records a point, which is durable once this returns.
  void add(const any_store& run, rollback_point point) {
    if (!create_or_recognize(run, next_key(), write_json(point))) {
      throw storage_error{"another rollback has come first: " + run.locate(next_key())};
    }
    take(std::move(point));
    try {
      for (const auto at : begun_checkpoints(run)) run.create(history_note_key(at), {});
    } catch (const storage_error&) {  // NOLINT(bugprone-empty-catch): the point holds without them.
    }
  }

  /// Throws `config_error` for a checkpoint that has been copied without the history files.
  void require_for(const any_store& run, version at) const {
    if (files > 0 || !run.size(history_note_key(at)) || of(run).files > 0) return;
    throw config_error{fmt::format(
        "{} is of a run that has been rolled back, but the history-*.json files that say how are "
        "not beside it; copy them too, or make the copy with `stint checkpoint fork`",
        run.locate(checkpoint_key(at)))};
  }

 private:
  void take(rollback_point point) {
    for (int left = point.replaces; left > 0 && !points.empty(); --left) points.pop_back();
    points.push_back(std::move(point));
    ++files;
  }

  std::string next_key() const {
    return fmt::format("{}/history-{:06}.json", checkpoints_folder, files + 1);
  }

  void read_next(const any_store& run) {
    const auto path = run.locate(next_key());
    const auto text = read_text(run, next_key());
    if (!text) throw damage_error{path + " is missing, so it is unknown which steps still count"};
    refuse_ciphertext(*text, path);
    try {
      take(read_json<rollback_point>(*text));
    } catch (const json::exception& problem) {
      throw damage_error{fmt::format("{} is damaged: {}", path, problem.what())};
    }
    if (points.back().format == rollback_point{}.format) return;
    throw config_error{fmt::format("{} has format version {}, but this release reads only {}", path,
                                   points.back().format, rollback_point{}.format)};
  }
};

template <class Io>
void fields(Io io, history& past) {
  io("points", past.points);
  io("files", past.files);
}

}  // namespace stint::detail
