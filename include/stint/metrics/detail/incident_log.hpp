#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <stint/metrics/detail/event_lines.hpp>
#include <stint/metrics/detail/generation_history.hpp>
#include <stint/metrics/detail/incident_writer.hpp>
#include <stint/metrics/run_progress.hpp>

namespace stint::detail {

/// A sentence for an event that a person wants to see, unless every generation has that event.
inline std::optional<std::string> incident_in(const event& entry) {
  if (entry.name == "restore" || entry.name == "snapshots") return std::nullopt;
  if (entry.name != "admission" || entry.text("status") != "refused") return notice_of(entry);
  return entry.text("host") + " is refused: " + entry.text("evidence");
}

/// Whether the event says that its generation has ended, or is about to.
inline bool ends_generation(const event& entry) {
  return entry.name == "fault" || entry.name == "departure" || entry.name == "preemption" ||
         entry.name == "stint.move" || (entry.name == "fatal" && entry.generation > 0) ||
         is_rollback(entry);
}

/// Sorts the events that a person wants to see into incidents, and adds the slowdowns.
class incident_grouping {
 public:
  /// The events are in order of time, and outlive this.
  incident_grouping(const std::vector<event>& events, const std::vector<slowdown>& slowdowns) {
    for (const auto& each : slowdowns) groups_.push_back({.slow = &each});
    for (const auto& each : events) {
      if (each.name != "stint.crash") add(each);
    }
    // A launcher knows a crash by its process alone, and logs it before the job logs the fault.
    for (const auto& each : events) {
      if (each.name == "stint.crash") add_crash(each);
    }
  }

  std::vector<incident> tell(const generation_history& history, std::int64_t last_step) const {
    // The last steps of a slowdown that goes on may be too few to tell.
    constexpr std::int64_t unclear_steps = 16;
    std::multimap<double, incident> by_time;
    for (const auto& each : groups_) {
      incident_writer writer{[&](const std::string& node, double since) {
        const auto found = releases_.find(node);
        return found != releases_.end() && found->second > since;
      }};
      for (const auto* entry : each.events) writer.add(*entry, incident_in(*entry).value_or(""));
      if (const auto* slow = each.slow) {
        writer.add(*slow, history.is_still_training(slow->generation) &&
                              slow->last_step + unclear_steps > last_step);
      }
      auto told = writer.finish();
      const auto ender = enders_.find(told.generation);
      if (ender != enders_.end() && &groups_[ender->second] == &each)
        history.add_recovery(told, [&](std::int64_t later) { return enders_.contains(later); });
      by_time.emplace(told.time, std::move(told));
    }
    std::vector<incident> all;
    all.reserve(by_time.size());
    for (auto& [time, told] : by_time) all.push_back(std::move(told));
    return all;
  }

 private:
  /// Events that are further apart are separate incidents.
  static constexpr double longest_gap = 600;

  struct group {
    std::vector<const event*> events{};
    const slowdown* slow = nullptr;
  };

  struct sighting {
    double time = 0;
    std::size_t group = 0;
  };

  /// Whether the event belongs with the end of its generation.
  static bool leads_to_end(const event& entry) {
    if (entry.name == "finding") return entry.text("remedy") != "ignore";
    if (entry.name == "command" && entry.text("name") == "evict")
      return entry.text("refused").empty();
    return ends_generation(entry) || entry.name == "dump" || entry.name == "quarantine" ||
           entry.name == "action";
  }

  /// Events with the same key are one incident, if they follow each other closely.
  static std::string key_of(const event& entry) {
    if (leads_to_end(entry) && entry.generation > 0)
      return "generation " + std::to_string(entry.generation);
    if (leads_to_end(entry) || entry.name == "admission" || entry.name == "fatal")
      return "host " + entry.text("host");
    if (entry.name == "checkpoint" || entry.name == "lag") return "saves";
    if (entry.name == "finding") return "finding " + entry.text("check");
    if (entry.name == "stint.crash") return "crash " + entry.text("signal");
    return entry.name + " " + incident_in(entry).value_or("");
  }

  static bool explains(const event& entry, const slowdown& slow) {
    if (entry.name != "finding" || entry.generation != slow.generation) return false;
    if (entry.time < slow.begin || entry.time > slow.end + longest_gap) return false;
    if (entry.text("check") == "link") return slow.cause == "link";
    return slow.cause == "rank" && (slow.host.empty() ? entry.text("check") == "straggler"
                                                      : slow.host == entry.text("host"));
  }

  /// Whether the event has found a slowdown to explain.
  bool add_to_slowdown(const event& entry) {
    group* latest = nullptr;
    for (auto& each : groups_) {
      if (each.slow == nullptr) break;
      if (explains(entry, *each.slow)) latest = &each;
    }
    if (latest != nullptr) latest->events.push_back(&entry);
    return latest != nullptr;
  }

  void add(const event& entry) {
    if (add_to_slowdown(entry) && !leads_to_end(entry)) return;
    if (entry.name == "command" && entry.text("name") == "unquarantine")
      releases_[entry.text("host")] = entry.time;
    const auto [open, is_new] = open_.try_emplace(key_of(entry), groups_.size());
    if (is_new || entry.time - groups_[open->second].events.back()->time > longest_gap) {
      open->second = groups_.size();
      groups_.emplace_back();
    }
    groups_[open->second].events.push_back(&entry);
    if (!ends_generation(entry)) return;
    enders_[entry.generation] = open->second;
    if (const auto* culprits = entry.find<std::vector<member>>("culprits")) {
      for (const auto& each : *culprits)
        processes_[{each.host, each.pid}].push_back({entry.time, open->second});
    }
  }

  /// A container can give its processes the same pids in each launch, so the nearest fault counts.
  void add_crash(const event& entry) {
    const auto known = processes_.find({entry.text("host"), count_in(entry, "pid")});
    if (known == processes_.end()) return add(entry);
    const auto nearest = std::ranges::min(
        known->second, {}, [&](const sighting& each) { return std::abs(each.time - entry.time); });
    groups_[nearest.group].events.push_back(&entry);
  }

  std::vector<group> groups_;                   ///< Those of the slowdowns come first.
  std::map<std::string, std::size_t> open_;     ///< The latest group of each key.
  std::map<std::int64_t, std::size_t> enders_;  ///< The group that has ended each generation.
  std::map<std::pair<std::string, std::int64_t>, std::vector<sighting>> processes_;  ///< Culprits.
  std::map<std::string, double> releases_;  ///< When each node last left quarantine.
};

/// Keeps the latest of the events that a person wants to see. They become incidents only at the end
/// of a reading, so it does not matter in which order the hosts' events have come.
class incident_log {
 public:
  /// Takes every event but the steps, with the ledger as it was before that event.
  void follow(const event& entry, const run_summary& so_far) {
    history_.add(entry, so_far);
    if (history_.size() >= 4 * most_read) history_.keep_latest(2 * most_read);
  }

  /// For an event that `incident_in` has a sentence for.
  void add(const event& entry) {
    // A flood of findings or crashes must not push out the faults.
    auto& notes = ends_generation(entry) && entry.name != "fatal" ? ends_ : others_;
    notes.insert(std::ranges::upper_bound(notes, entry.time, {}, &note::time),
                 {entry.time, event_line(shortened(entry))});
    if (notes.size() >= 2 * most_read) keep_latest(notes, most_read);
  }

  void prepare_to_store() {
    keep_latest(ends_, ends_stored);
    keep_latest(others_, others_stored);
    history_.keep_latest(4 * ends_stored);
  }

  /// Fills in the incidents of a run whose ledger is closed.
  void close(run_progress& run, const recovery_losses& before_closing) {
    constexpr std::size_t sentences = 5;
    keep_latest(ends_, most_read);
    keep_latest(others_, most_read);
    std::vector<note> notes;
    std::ranges::merge(others_, ends_, std::back_inserter(notes), {}, &note::time, &note::time);
    std::vector<event> events;
    for (const auto& each : notes) {
      if (auto entry = parse_event(each.line)) events.push_back(std::move(*entry));
    }
    for (auto i = events.size() - std::min(events.size(), sentences); i < events.size(); ++i)
      run.last_incidents.push_back(incident_in(events[i]).value_or(""));
    history_.close(before_closing, recovery_losses::in(run.summary));
    run.incidents =
        incident_grouping{events, run.summary.slowdowns}.tell(history_, run.summary.steps);
  }

  template <class Io>
  friend void fields(Io io, incident_log& self) {
    io("ends", self.ends_);
    io("others", self.others_);
    io("generations", self.history_);
  }

 private:
  static constexpr std::size_t most_read = 4096;
  static constexpr std::size_t ends_stored = 16;
  static constexpr std::size_t others_stored = 128;

  struct note {
    double time = 0;
    std::string line;

    template <class Io>
    friend void fields(Io io, note& self) {
      io("time", self.time);
      io("line", self.line);
    }
  };

  static void keep_latest(std::vector<note>& notes, std::size_t count) {
    if (notes.size() > count)
      notes.erase(notes.begin(), notes.end() - static_cast<std::ptrdiff_t>(count));
  }

  /// An event of bounded size. It keeps as many culprits as a rack has.
  static event shortened(event entry) {
    constexpr std::size_t most_culprits = 72;
    constexpr std::size_t longest_text = 600;
    std::erase_if(entry.fields, [](const auto& each) { return each.first.starts_with("check."); });
    // The next generation makes this rollback, for what the last one has found.
    if (is_rollback(entry) && entry.text("by") == "the check for corruption") --entry.generation;
    if (const auto* culprits = entry.find<std::vector<member>>("culprits"))
      entry.fields["culprit_count"] = static_cast<std::int64_t>(culprits->size());
    for (auto& [name, value] : entry.fields) {
      if (auto* text = std::get_if<std::string>(&value); text != nullptr && name != "path")
        text->resize(std::min(text->size(), longest_text));
      if (auto* members = std::get_if<std::vector<member>>(&value))
        members->resize(std::min(members->size(), most_culprits));
    }
    return entry;
  }

  std::vector<note> ends_;  ///< Of the events that end a generation.
  std::vector<note> others_;
  generation_history history_;
};

}  // namespace stint::detail
