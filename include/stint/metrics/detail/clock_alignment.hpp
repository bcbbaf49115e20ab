#pragma once

#include <algorithm>
#include <cmath>
#include <compare>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include <stint/core/event.hpp>

namespace stint::detail {

/// Whether the ledger charges the time before this event to a cause.
inline bool moves_the_clock(const event& entry) {
  const std::string_view name = entry.name;
  return name == "step" || name == "generation" || name == "restore" || name == "fault" ||
         name == "finish";
}

/// Puts a run's events on the clock of its first coordinator.
///
/// A `step` event gives the time since its generation's restore, and a `restore` event the time
/// since an earlier restore, both by a steady clock. Wall clocks therefore matter only across a gap
/// that no process has lived through.
///
/// Call `note` for the events in any order, then `anchor`, then `order_of`. The aligner keeps only
/// each generation's landmarks: its `generation`, `restore` and `finish` events and last two steps.
class clock_aligner {
 public:
  /// What events are sorted by. At equal times, a generation's opening comes first.
  struct order {
    double time = 0;  ///< On the common clock.
    std::int64_t generation = 0;
    bool follows_opening = true;
    double logged_time = 0;

    auto operator<=>(const order&) const = default;
  };

  /// A copy of the event with only the fields that alignment uses.
  static event timing_of(const event& entry) {
    event timing{entry.name, entry.generation, {}, entry.time};
    for (const auto* name :
         {"elapsed_s", "host", "previous", "seated_s", "since_previous_s", "step"}) {
      if (const auto found = entry.fields.find(name); found != entry.fields.end())
        timing.fields.insert(*found);
    }
    return timing;
  }

  void note(const event& entry) {
    auto& log = logs_[entry.generation];
    const auto keep_later = [&](std::optional<event>& known) {
      if (!known || known->time < entry.time) known = timing_of(entry);
    };
    if (entry.name == "generation") keep_later(log.opening);
    if (entry.name == "restore") keep_later(log.restore);
    if (entry.name == "finish") keep_later(log.finish);
    if (entry.name != "step") return;
    log.last_steps[entry.number("step")].try_emplace(entry.time, timing_of(entry));
    if (log.last_steps.size() > 2) log.last_steps.erase(log.last_steps.begin());
  }

  /// Noting these makes another aligner like this one.
  void for_each_landmark(const std::function<void(const event&)>& visit) const {
    for (const auto& [number, log] : logs_) {
      for (const auto* each : {&log.opening, &log.restore, &log.finish}) {
        if (*each) visit(**each);
      }
      for (const auto& [step, copies] : log.last_steps) {
        for (const auto& [time, each] : copies) visit(each);
      }
    }
  }

  void anchor() {
    const generation_log* last = nullptr;
    for (auto& [number, log] : logs_) {
      anchor(log, last);
      if (log.opening || log.restore) last = &log;
    }
  }

  order order_of(const event& entry) const {
    const auto log = logs_.find(entry.generation);
    if (log == logs_.end()) return {entry.time, entry.generation, true, entry.time};
    const auto next = std::next(log);
    const auto* successor = next != logs_.end() && next->second.opening ? &next->second : nullptr;
    return {time_of(entry, log->second, successor), entry.generation,
            !is_same(entry, log->second.opening), entry.time};
  }

  /// The last step of the newest generation that has made any.
  std::optional<order> last_step() const {
    for (const auto& [number, log] : std::views::reverse(logs_)) {
      const auto& steps = log.last_steps;
      if (!steps.empty()) return order_of(steps.rbegin()->second.begin()->second);
    }
    return std::nullopt;
  }

 private:
  struct generation_log {
    std::optional<event> opening;
    std::optional<event> restore;
    std::optional<event> finish;
    /// By number and then by logged time, since a successor can log a step again.
    std::map<double, std::map<double, event>> last_steps;
    double offset = 0;  ///< Added to the coordinator's clock.

    double opened() const {
      const bool is_timed = restore && restore->fields.contains("seated_s");
      return is_timed || !opening ? restored() - restore->number("seated_s")
                                  : opening->time + offset;
    }

    double restored() const { return restore->time + offset; }
  };

  static bool is_same(const event& entry, const std::optional<event>& landmark) {
    return landmark && entry.time == landmark->time && entry.name == landmark->name;
  }

  /// Ranks end a restore at slightly different moments, so a wall clock that nearly agrees with the
  /// measured spans is the more exact of the two.
  static double better_of(double by_clock, double by_spans) {
    return std::abs(by_clock - by_spans) < 0.25 ? by_clock : by_spans;
  }

  /// Finds the offset of a generation's clock. `last`, the one before, has its own already.
  void anchor(generation_log& log, const generation_log* last) {
    const auto& first = log.opening ? log.opening : log.restore;
    const auto host = first ? first->text("host") : "";
    log.offset = offset_of(host).value_or(last ? last->offset : 0);
    if (!first) return;
    if (const auto restored = time_by_link(log)) {
      log.offset = better_of(log.restored(), *restored) - log.restore->time;
    } else {
      // Nothing but the wall clocks tells of the gap, and it cannot be negative.
      if (!offset_of(host)) log.offset = 0;
      if (last) log.offset += std::max(0.0, earliest_start_of(log, *last) - log.opened());
    }
    offsets_[host] = log.offset;
  }

  std::optional<double> offset_of(const std::string& host) const {
    const auto known = offsets_.find(host);
    return known != offsets_.end() ? std::optional{known->second} : std::nullopt;
  }

  std::optional<double> time_by_link(const generation_log& log) const {
    if (!log.restore) return std::nullopt;
    const auto* number = log.restore->find<std::int64_t>("previous");
    if (number == nullptr || *number >= log.restore->generation) return std::nullopt;
    const auto previous = logs_.find(*number);
    if (previous == logs_.end() || !previous->second.restore) return std::nullopt;
    return previous->second.restored() + log.restore->number("since_previous_s");
  }

  /// When the generation before this one ended. A frozen coordinator can log a step late, so its
  /// last step counts only if this generation resumed from it.
  double earliest_start_of(const generation_log& log, const generation_log& last) const {
    double end = last.restore ? last.restored() : last.opened();
    if (last.finish) end = std::max(end, time_of(*last.finish, last, nullptr));
    const double resumed = log.restore ? log.restore->number("step") : 0;
    for (const auto& [step, copies] : last.last_steps) {
      if (step > resumed && step == last.last_steps.rbegin()->first) continue;
      double earliest = std::numeric_limits<double>::max();
      for (const auto& [logged, each] : copies)
        earliest = std::min(earliest, time_of(each, last, nullptr));
      end = std::max(end, earliest);
    }
    return end;
  }

  double time_of(const event& entry, const generation_log& log,
                 const generation_log* successor) const {
    if (is_same(entry, log.opening)) return log.opened();
    if (is_same(entry, log.restore)) return log.restored();
    if (log.restore && entry.fields.contains("elapsed_s") &&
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
};

/// Recognises the events that a copied file repeats. It is given events in their aligned order.
class repeat_filter {
 public:
  bool is_repeat(double time, const event& entry) {
    if (std::exchange(time_, time) != time) seen_.clear();
    return moves_the_clock(entry) &&
           !seen_.emplace(entry.time, entry.generation, entry.name, entry.number("step")).second;
  }

 private:
  double time_ = 0;
  std::set<std::tuple<double, std::int64_t, std::string, double>> seen_;
};

}  // namespace stint::detail
