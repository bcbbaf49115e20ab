#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include <stint/core/event.hpp>

namespace stint::detail {

/// Puts a run's events on the clock of its first coordinator.
///
/// A `step` event gives the time since its generation's restore, and a `restore` event the time
/// since an earlier restore, both by a steady clock. Wall clocks therefore matter only across a gap
/// that no process has lived through.
class clock_aligner {
 public:
  explicit clock_aligner(const std::vector<event>& events) {
    std::set<std::tuple<double, std::int64_t, std::string_view, double>>
        seen;  // A file may be copied.
    for (const auto& entry : events) {
      const bool may_repeat = entry.name == "step" || entry.name == "generation" ||
                              entry.name == "restore" || entry.name == "fault" ||
                              entry.name == "finish";
      if (may_repeat &&
          !seen.emplace(entry.time, entry.generation, entry.name, entry.number("step")).second)
        continue;
      auto& log = logs_[entry.generation];
      log.events.push_back(&entry);
      if (entry.name == "generation") log.opening = &entry;
      if (entry.name == "restore") log.restore = &entry;
    }
    for (auto& [number, log] : logs_) anchor(log);
  }

  std::multimap<double, const event*> events() const {
    std::multimap<double, const event*> all;
    for (auto log = logs_.begin(); log != logs_.end(); ++log) {
      const auto next = std::next(log);
      const auto* successor = next != logs_.end() && next->second.opening ? &next->second : nullptr;
      // Events of equal time keep the order in which they are added.
      if (const auto* opening = log->second.opening) all.emplace(log->second.opened(), opening);
      for (const auto* entry : log->second.events) {
        if (entry == log->second.opening) continue;
        all.emplace(time_of(*entry, log->second, successor), entry);
      }
    }
    return all;
  }

 private:
  struct generation_log {
    std::vector<const event*> events;
    const event* opening = nullptr;
    const event* restore = nullptr;
    double offset = 0;  ///< Added to the coordinator's clock.

    double opened() const {
      const bool is_timed = restore != nullptr && restore->fields.contains("seated_s");
      return is_timed || opening == nullptr ? restored() - restore->number("seated_s")
                                            : opening->time + offset;
    }

    double restored() const { return restore->time + offset; }
  };

  static constexpr double never = std::numeric_limits<double>::lowest();

  /// Ranks end a restore at slightly different moments, so a wall clock that nearly agrees with the
  /// measured spans is the more exact of the two.
  static double better_of(double by_clock, double by_spans) {
    return std::abs(by_clock - by_spans) < 0.25 ? by_clock : by_spans;
  }

  /// Finds the offset of a generation's clock. Earlier generations have theirs already.
  void anchor(generation_log& log) {
    const auto* first = log.opening ? log.opening : log.restore;
    const auto host = first ? first->text("host") : "";
    log.offset = offset_of(host).value_or(last_ ? last_->offset : 0);
    if (first == nullptr) return;
    if (const auto restored = time_by_link(log)) {
      log.offset = better_of(log.restored(), *restored) - log.restore->time;
    } else {
      // Nothing but the wall clocks tells of the gap, and it cannot be negative.
      if (!offset_of(host)) log.offset = 0;
      log.offset += std::max(0.0, earliest_start_of(log) - log.opened());
    }
    offsets_[host] = log.offset;
    last_ = &log;
  }

  std::optional<double> offset_of(const std::string& host) const {
    const auto known = offsets_.find(host);
    return known != offsets_.end() ? std::optional{known->second} : std::nullopt;
  }

  std::optional<double> time_by_link(const generation_log& log) const {
    if (log.restore == nullptr) return std::nullopt;
    const auto* number = log.restore->find<std::int64_t>("previous");
    if (number == nullptr || *number >= log.restore->generation) return std::nullopt;
    const auto previous = logs_.find(*number);
    if (previous == logs_.end() || previous->second.restore == nullptr) return std::nullopt;
    return previous->second.restored() + log.restore->number("since_previous_s");
  }

  /// When the generation before this one ended. A frozen coordinator can log a step late, so its
  /// last step counts only if this generation resumed from it.
  double earliest_start_of(const generation_log& log) const {
    if (last_ == nullptr) return never;
    double end = last_->restore ? last_->restored() : last_->opened();
    std::map<double, double> step_times;
    for (const auto* entry : last_->events) {
      const double time = time_of(*entry, *last_, nullptr);
      if (entry->name == "finish") end = std::max(end, time);
      if (entry->name != "step") continue;
      auto& earliest = step_times.try_emplace(entry->number("step"), time).first->second;
      earliest = std::min(earliest, time);
    }
    const double resumed = log.restore ? log.restore->number("step") : 0;
    for (const auto& [step, time] : step_times) {
      if (step <= resumed || step < step_times.rbegin()->first) end = std::max(end, time);
    }
    return end;
  }

  double time_of(const event& entry, const generation_log& log,
                 const generation_log* successor) const {
    if (&entry == log.opening) return log.opened();
    if (&entry == log.restore) return log.restored();
    if (log.restore != nullptr && entry.fields.contains("elapsed_s") &&
        (entry.name == "step" || entry.name == "finish")) {
      return better_of(entry.time + log.offset, log.restored() + entry.number("elapsed_s"));
    }
    // The next generation's coordinator reports a fault, just before it begins.
    if (entry.name == "fault" && successor) {
      return successor->opened() - std::max(0.0, successor->opening->time - entry.time);
    }
    const auto host = entry.text("host");
    const double time =
        entry.time + (host.empty() ? log.offset : offset_of(host).value_or(log.offset));
    return entry.name == "command" && log.restore ? std::max(time, log.restored()) : time;
  }

  std::map<std::int64_t, generation_log> logs_;
  std::map<std::string, double> offsets_;
  const generation_log* last_ = nullptr;
};

}  // namespace stint::detail
