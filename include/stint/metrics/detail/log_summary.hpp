#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <deque>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <stint/core/detail/hash.hpp>
#include <stint/metrics/detail/log_merge.hpp>
#include <stint/metrics/detail/log_position.hpp>
#include <stint/metrics/detail/progress_tracker.hpp>

namespace stint::detail {

/// A reading of the log that was stopped part of the way, and can go on from there. A new one
/// stands at the log's start, and serves for one call.
///
/// A stored summary is only a cache. The log can contradict it: by losing a file, by gaining an
/// event from before the summary's end, or by going back to a forgotten step. The calls then fail,
/// and the caller starts again with a new summary, for which they never fail.
class log_summary {
 public:
  /// Nothing if there is none, or if it is damaged or of another format.
  static std::optional<log_summary> load(const any_store& run) try {
    const auto text = read_text(run, key).value_or("");
    const auto body = text.substr(text.find('\n') + 1);
    if (!text.starts_with(heading_for(body))) return std::nullopt;
    auto stored = read_json<log_summary>(body);
    stored.is_stored_ = true;
    return stored;
  } catch (const error&) {
    return std::nullopt;
  } catch (const json::exception&) {
    return std::nullopt;
  }

  /// Reads to the log's end.
  std::optional<run_progress> finish(const log_source& source, const run_observer* observer,
                                     const std::function<bool()>& owns_ranks) {
    log_index index;
    if (!begin(source, index, observer)) return std::nullopt;
    log_merge events{source, index};
    while (auto next = events.next()) {
      if (!fold(*next)) return std::nullopt;
    }
    auto result = tracker_.close(owns_ranks);
    if (is_stored_ && !tracker_.is_exact()) return std::nullopt;
    result.unreadable_lines = events.unreadable_lines;
    if (const auto& [file, line] = events.first_unreadable; line > 0)
      result.first_unreadable = fmt::format("{}:{}", source.run.locate("events/" + file), line);
    return result;
  }

  /// Reads on as far as later events are unlikely to change anything, and stores the result.
  bool update(const log_source& source, seconds since_last) {
    log_index index;
    if (!begin(source, index, nullptr)) return false;
    const auto last_step = index.clocks.last_step();
    if (!last_step) return true;
    log_merge events{source, index};
    std::deque<timed_event> held;
    const auto is_due = [&](const timed_event& first) {
      if (first.first <= end_) return true;
      return is_settled(first, *last_step) &&
             (held.size() > events_held || first.first < last_step->time - seconds_held);
    };
    while (auto next = events.next()) {
      for (held.push_back(std::move(*next)); !held.empty() && is_due(held.front());
           held.pop_front()) {
        if (!fold(held.front())) return false;
      }
      if (held.size() > most_events_held) return true;  // A later update will get further.
    }
    if (is_stored_ && !tracker_.is_exact()) return false;

    for (const auto& each : held) held_lines_ += event_line(each.second);
    index.clocks.for_each_landmark([&](const event& each) { landmark_lines_ += event_line(each); });
    position_.close_finished_pages(since_last);
    tracker_.prepare_to_store();
    const auto body = write_json(*this);
    source.run.replace(key, bytes_of(heading_for(body) + body));
    return true;
  }

  template <class Io>
  friend void fields(Io io, log_summary& self) {
    io("position", self.position_);
    io("landmarks", self.landmark_lines_);
    io("held", self.held_lines_);
    io("tracker", self.tracker_);
    io("end", self.end_);
  }

 private:
  using timed_event = std::pair<double, event>;

  static constexpr const char* key = "events-summary";
  /// Raise this with every change to what a summary holds or to how it is computed.
  static constexpr int format = 3;
  /// The summary ends this far before the last step, by time or by count, so that the events that
  /// are still on their way fall after its end.
  static constexpr double seconds_held = 10;
  static constexpr std::size_t events_held = 512;
  static constexpr std::size_t most_events_held = 16'384;

  static std::string heading_for(std::string_view body) {
    return fmt::format("stint summary {} {:016x}\n", format, hash_of(bytes_of(body)));
  }

  /// Whether the event's aligned time is final. That of a fault depends on the next generation.
  static bool is_settled(const timed_event& timed, const clock_aligner::order& last_step) {
    const auto& [time, entry] = timed;
    const auto last_settled =
        entry.name == "fault" ? last_step.generation - 1 : last_step.generation;
    return time < last_step.time && (!moves_the_clock(entry) || entry.generation <= last_settled);
  }

  bool begin(const log_source& source, log_index& index, const run_observer* observer) {
    line_reader landmarks{std::exchange(landmark_lines_, {})};
    while (const auto line = landmarks.next()) {
      if (const auto entry = parse_event(*line)) index.clocks.note(*entry);
    }
    line_reader held{std::exchange(held_lines_, {})};
    index.scan("", held);
    if (!position_.advance(source, index)) return false;
    index.clocks.anchor();
    tracker_.begin(std::move(index.targets), observer);
    stored_end_ = end_;
    return true;
  }

  bool fold(timed_event& timed) {
    auto& [time, entry] = timed;
    if (is_stored_ && time <= stored_end_ && tracker_.needs_order(entry)) return false;
    end_ = std::max(end_, time);
    tracker_.add(time, std::move(entry));
    return true;
  }

  log_position position_;
  std::string landmark_lines_;  ///< For the `clock_aligner`.
  std::string held_lines_;      ///< The events that have been read but lie after `end_`.
  progress_tracker tracker_;
  double end_ = std::numeric_limits<double>::lowest();  ///< The time that the tracker has reached.
  double stored_end_ = 0;
  bool is_stored_ = false;
};

}  // namespace stint::detail
