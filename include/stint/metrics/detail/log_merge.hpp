#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/metrics/detail/log_index.hpp>

namespace stint::detail {

/// The second of two passes over a log. It merges the segments by their aligned times, and holds
/// only a window on each segment that spans the present.
class log_merge {
 public:
  /// Both must outlive this, and the index's clocks must be anchored.
  log_merge(const log_source& source, const log_index& index) : source_{&source}, index_{&index} {
    // A segment is opened well before its first event, in case a later line has an earlier time.
    constexpr double early_seconds = 60;
    for (std::size_t number = 0; number < index.segments.size(); ++number) {
      double start = std::numeric_limits<double>::max();
      for (const auto& each : index.segments[number].first_events)
        start = std::min(start, index.clocks.order_of(each).time - early_seconds);
      unopened_.emplace_back(start, number);
    }
    std::ranges::sort(unopened_, std::greater{});
  }

  /// The next event as it was logged, with its aligned time. Repeats are left out.
  std::optional<std::pair<double, event>> next() {
    while (true) {
      open_due_segments();
      if (open_.empty()) return std::nullopt;
      auto place = open_.extract(open_.begin());
      auto& window = place.mapped()->window;
      auto taken = window.extract(window.begin());
      if (fill(*place.mapped())) {
        place.key().first = window.begin()->first.first;
        open_.insert(std::move(place));
      }
      const double time = taken.key().first.time;
      if (!repeats_.is_repeat(time, taken.mapped())) return {{time, std::move(taken.mapped())}};
    }
  }

  std::int64_t unreadable_lines = 0;
  std::pair<std::string, std::int64_t> first_unreadable;  ///< A file and a line.

 private:
  /// Threads log in a slightly different order than they read the clock. An event is therefore
  /// passed on only once this many after it have been read.
  static constexpr std::size_t lookahead = 256;

  /// An event's place in time, and a number that breaks ties.
  using sort_key = std::pair<clock_aligner::order, std::size_t>;

  struct cursor {
    const log_segment* segment = nullptr;
    std::size_t extents_begun = 0;
    std::optional<line_reader> lines{};
    std::int64_t line_number = 0;
    std::size_t events_read = 0;
    std::map<sort_key, event> window{};
  };

  void open_due_segments() {
    while (!unopened_.empty() &&
           (open_.empty() || unopened_.back().first <= open_.begin()->first.first.time)) {
      const auto number = unopened_.back().second;
      unopened_.pop_back();
      auto opened = std::make_unique<cursor>();
      opened->segment = &index_->segments[number];
      if (!fill(*opened)) continue;
      const sort_key first{opened->window.begin()->first.first, number};
      open_.emplace(first, std::move(opened));
    }
  }

  /// Reads until the window's first event can be passed on. False if there is none left.
  bool fill(cursor& at) {
    while (at.window.empty() || at.events_read - at.window.begin()->first.second <= lookahead) {
      const auto line = next_line(at);
      if (!line) break;
      if (auto entry = parse_event(*line)) {
        const sort_key key{index_->clocks.order_of(*entry), at.events_read++};
        at.window.emplace_hint(at.window.end(), key, std::move(*entry));
      } else if (!is_blank_line(*line)) {
        const std::pair place{at.segment->extents[at.extents_begun - 1].file, at.line_number};
        if (unreadable_lines++ == 0 || place < first_unreadable) first_unreadable = place;
      }
    }
    return !at.window.empty();
  }

  std::optional<std::string_view> next_line(cursor& at) const {
    while (true) {
      ++at.line_number;
      if (const auto line = at.lines ? at.lines->next() : std::nullopt) return line;
      at.lines.reset();
      if (at.extents_begun == at.segment->extents.size()) return std::nullopt;
      const auto& extent = at.segment->extents[at.extents_begun++];
      at.lines = extent.text ? line_reader{*extent.text}
                             : line_reader{*source_, extent.file, extent.begin, extent.end};
      at.line_number = extent.first_line - 1;
    }
  }

  const log_source* source_;
  const log_index* index_;
  std::vector<std::pair<double, std::size_t>> unopened_;  ///< The earliest is last.
  std::map<sort_key, std::unique_ptr<cursor>> open_;      ///< By their next events.
  repeat_filter repeats_;
};

}  // namespace stint::detail
