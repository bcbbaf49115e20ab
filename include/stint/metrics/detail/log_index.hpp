#pragma once

#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/metrics/detail/clock_alignment.hpp>
#include <stint/metrics/detail/event_files.hpp>
#include <stint/metrics/detail/line_reader.hpp>
#include <stint/metrics/detail/step_history.hpp>
#include <stint/metrics/event_queries.hpp>

namespace stint::detail {

/// Consecutive lines of one file.
struct log_extent {
  std::string file;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::int64_t first_line = 1;
  std::optional<std::string> text{};  ///< If the lines need not be read from the store again.
};

/// What one writer has logged about one generation. Its events are nearly in order of time.
struct log_segment {
  std::vector<log_extent> extents;
  std::vector<event> first_events;  ///< The timing of its first event and of its first step.

  bool has_steps() const { return !first_events.empty() && first_events.back().name == "step"; }
};

/// The first of two passes over a log. It divides the files into segments, and finds what the
/// second pass must know in advance: the clocks' offsets, and the steps that the run goes back to.
/// It parses only the few lines that tell of these.
class log_index {
 public:
  struct scanned {
    std::uint64_t end = 0;  ///< Before a last line that may be incomplete.
    bool has_steps = false;
  };

  /// Takes the rest of a file's lines. A writer's pages must come in order. The lines of a file
  /// with no name are kept in memory.
  scanned scan(const std::string& file, line_reader& lines) {
    scanned found{lines.offset()};
    std::optional<std::int64_t> generation;
    log_segment* segment = nullptr;
    for (std::int64_t number = 1; const auto line = lines.next(); ++number) {
      auto head = line->ends_with('\n') ? peek(*line) : std::nullopt;
      const auto entry = head ? std::nullopt : parse_event(*line);
      if (entry) head = {entry->name, entry->generation};
      if (head || line->ends_with('\n')) found.end = lines.offset();
      if (segment == nullptr || (head && head->generation != generation)) {
        note_last_steps();
        generation = head ? head->generation : 0;
        segment = &segment_of(file, *generation);
        segment->extents.push_back({file, lines.offset() - line->size(), 0, number, ""});
      }
      extend(segment->extents.back(), *line, lines.offset());
      if (head) note(*segment, head->name, *line);
      found.has_steps = found.has_steps || (head && head->name == "step");
    }
    note_last_steps();
    return found;
  }

  clock_aligner clocks;
  rewind_targets targets;
  std::vector<log_segment> segments;

 private:
  /// Short extents are kept, since most files hold a line or two and a request costs more.
  static constexpr std::size_t longest_text = 4 << 10;
  static constexpr std::size_t most_text = 8 << 20;

  struct line_head {
    std::string_view name;
    std::int64_t generation = 0;
  };

  /// An event's name and generation, if the line is spelt as the library spells it.
  static std::optional<line_head> peek(std::string_view line) {
    const auto after = [&](std::string_view key) {
      const auto at = line.find(key);
      return at == std::string_view::npos ? std::string_view{} : line.substr(at + key.size());
    };
    line = after(R"("event":")");
    line_head head{line.substr(0, line.find('"'))};
    line = after(R"("generation":)");
    const auto parsed = std::from_chars(line.data(), line.data() + line.size(), head.generation);
    return parsed.ec == std::errc{} ? std::optional{head} : std::nullopt;
  }

  log_segment& segment_of(const std::string& file, std::int64_t generation) {
    const auto writer = writer_of(file);
    const auto [known, is_new] = segment_numbers_.try_emplace(
        {writer.empty() ? file : std::string{writer}, generation}, segments.size());
    return is_new ? segments.emplace_back() : segments[known->second];
  }

  void extend(log_extent& extent, std::string_view line, std::uint64_t end) {
    extent.end = end;
    if (!extent.text) return;
    if (extent.file.empty() || (end - extent.begin <= longest_text && text_bytes_ < most_text)) {
      *extent.text += line;
      text_bytes_ += line.size();
    } else {
      text_bytes_ -= std::exchange(extent.text, std::nullopt)->size();
    }
  }

  void note(log_segment& segment, std::string_view name, std::string_view line) {
    if (name == "step") last_steps_[steps_++ % last_steps_.size()] = line;
    const bool is_first = segment.first_events.empty() || (name == "step" && !segment.has_steps());
    const bool is_landmark = name == "generation" || name == "restore" || name == "finish";
    const auto entry =
        is_first || is_landmark || name == "command" ? parse_event(line) : std::nullopt;
    if (!entry) return;
    clocks.note(*entry);
    if (is_first) segment.first_events.push_back(clock_aligner::timing_of(*entry));
    if (name == "step") targets.insert(count_in(*entry, "step") - 1);
    if (name == "restore" || is_rollback(*entry)) targets.insert(count_in(*entry, "step"));
  }

  void note_last_steps() {
    for (auto left = std::min(std::exchange(steps_, 0), last_steps_.size()); left-- > 0;) {
      if (const auto step = parse_event(last_steps_[left])) clocks.note(*step);
    }
  }

  std::map<std::pair<std::string, std::int64_t>, std::size_t> segment_numbers_;
  std::size_t text_bytes_ = 0;
  std::array<std::string, 3>
      last_steps_;  ///< Of this extent. The aligner needs two that are whole.
  std::size_t steps_ = 0;
};

}  // namespace stint::detail
