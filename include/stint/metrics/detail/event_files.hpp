#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include <stint/core/error.hpp>
#include <stint/core/event.hpp>
#include <stint/core/time.hpp>
#include <stint/core/version.hpp>
#include <stint/metrics/detail/event_lines.hpp>
#include <stint/store/store.hpp>

// The files of the event log. Each is a page, `events/GENERATION-WRITER.NUMBER.jsonl`, and a writer
// adds only to its last. In a directory, release 0.1 left out the number.
namespace stint::detail {

inline std::string page_name(const std::string& stem, std::int64_t number) {
  return fmt::format("{}.{:06}.jsonl", stem, number);
}

/// The writer in a page's name. Empty for a file that the library has not named, such as a copy.
inline std::string_view writer_of(std::string_view name) {
  constexpr std::string_view digits = "0123456789";
  constexpr std::size_t dash = 8;
  if (name.find_first_not_of(digits) != dash || name[dash] != '-') return {};
  const auto dot = name.find('.');
  if (dot == std::string_view::npos) return {};
  const auto rest = name.substr(std::min(name.find_first_not_of(digits, dot + 1), name.size()));
  return rest == "jsonl" || rest == ".jsonl" ? name.substr(dash + 1, dot - dash - 1) : "";
}

/// A writer that has been silent for this long begins a new page, so that readers can stop looking
/// at the old one. There are few writers of steps, and their steps may be slow.
inline seconds longest_silence(bool has_steps) { return seconds{has_steps ? 3600 : 60}; }

inline version step_of(const event& entry) {
  return {entry.generation, static_cast<std::int64_t>(entry.number("step"))};
}

inline void for_each_event_at_end(const any_store& run, const std::string& name,
                                  const std::function<void(const event&)>& visit) {
  constexpr std::uint64_t tail_bytes = 256 << 10;
  std::istringstream lines{read_text(run, "events/" + name, tail_bytes).value_or("")};
  for (std::string line; std::getline(lines, line);) {
    if (const auto entry = parse_event(line)) visit(*entry);
  }
}

/// Whether the file can hold events of that generation or later. No file holds an event of a later
/// generation than it is named for.
inline bool reaches(const std::string& name, std::int64_t generation) {
  return name >= fmt::format("{:08}", generation);
}

/// Visits the events at the ends of the files that can hold `generation` or later, back to each
/// writer's last two pages with steps. With no generation, it goes back only as far as the newest
/// step could lie. It leaves out what processes logged before their first generation.
inline void for_each_recent_event(const any_store& run, std::optional<std::int64_t> generation,
                                  const std::function<void(const event&)>& visit) {
  auto oldest = std::max<std::int64_t>(generation.value_or(1), 1);
  std::string stem;
  int pages_with_steps = 0;
  for (auto names = run.list("events"); !names.empty(); names.pop_back()) {
    if (!reaches(names.back(), oldest)) break;
    const auto later_stem = std::exchange(stem, names.back().substr(0, names.back().find('.')));
    if (stem != later_stem) pages_with_steps = 0;
    if (pages_with_steps == 2) continue;
    bool has_steps = false;
    for_each_event_at_end(run, names.back(), [&](const event& entry) {
      has_steps = has_steps || entry.name == "step";
      if (!generation && entry.name == "step") oldest = std::max(oldest, entry.generation);
      visit(entry);
    });
    if (has_steps) ++pages_with_steps;
  }
}

/// The cause in the `fatal` event of a process that ended around `generation` or later, or before
/// it had joined any.
inline std::optional<std::string> logged_fatal_cause(const any_store& run, std::int64_t generation,
                                                     int pid) {
  constexpr std::int64_t generations_back = 16;  // The others may have regrouped since.
  const auto oldest = std::max<std::int64_t>(generation - generations_back, 0);
  std::optional<std::string> cause;
  for (auto names = run.list("events"); !names.empty() && !cause; names.pop_back()) {
    if (reaches(names.back(), 1) && !reaches(names.back(), oldest)) continue;
    for_each_event_at_end(run, names.back(), [&](const event& entry) {
      if (entry.name == "fatal" && entry.number("pid") == pid) cause = entry.text("cause");
    });
  }
  return cause;
}

/// Writes a log to a store that can append. The pages are bounded because an encrypted one can only
/// be read from its start.
class appended_pages {
 public:
  static constexpr std::size_t page_bytes = 4 << 20;

  /// What the store does not take is lost.
  void add(const any_store& run, const std::string& stem, const std::string& lines) try {
    if (stem != stem_ || bytes_ >= page_bytes) {
      key_ = page_name(stem, begun_++);
      stem_ = stem;
      bytes_ = 0;
    }
    run.append(key_, bytes_of(std::exchange(is_torn_, true) ? "\n" + lines : lines));
    is_torn_ = false;
    bytes_ += lines.size();
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): the next call ends the torn line.
  }

  void end_page() { stem_.clear(); }

 private:
  std::string stem_;
  std::string key_;
  std::int64_t begun_ = 0;
  std::size_t bytes_ = 0;
  bool is_torn_ = false;
};

/// Writes a log to a store that cannot append, such as S3. The last page is uploaded again as it
/// grows and a full page never is, so the bytes uploaded are linear in the length of the log.
class event_pages {
 public:
  static constexpr std::size_t page_bytes = 256 << 10;

  /// Adds to the pages `STEM.NUMBER.jsonl`. What the store does not take goes with the next call.
  void add(const any_store& run, const std::string& stem, const std::string& lines) {
    if (stem != stem_ || pages_.back().lines.size() >= page_bytes) {
      if (is_stored_) pages_.clear();
      if (pages_.size() == most_pages_held) pages_.pop_front();
      pages_.push_back({page_name(stem, begun_++), {}});
      stem_ = stem;
    }
    pages_.back().lines += lines;
    is_stored_ = upload(run);
  }

  void end_page() { stem_.clear(); }

 private:
  static constexpr std::size_t most_pages_held = 16;

  struct page {
    std::string key;
    std::string lines;
  };

  bool upload(const any_store& run) try {
    for (;; pages_.pop_front()) {
      run.replace(pages_.front().key, bytes_of(pages_.front().lines));
      if (pages_.size() == 1) return true;
    }
  } catch (const error&) {
    return false;
  }

  std::list<page> pages_;
  std::string stem_;
  std::int64_t begun_ = 0;
  bool is_stored_ = true;
};

}  // namespace stint::detail
