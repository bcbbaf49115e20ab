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
#include <variant>
#include <vector>

#include <stint/core/detail/json.hpp>
#include <stint/core/error.hpp>
#include <stint/core/event.hpp>
#include <stint/core/version.hpp>
#include <stint/metrics/detail/reserved_names.hpp>
#include <stint/store/store.hpp>

// The files of the event log, which have one JSON object on each line.
namespace stint::detail {

template <class Io>
void fields(Io io, member& who) {
  io("rank", who.rank);
  io("host", who.host);
  io("pid", who.pid);
}

template <class Io>
void fields(Io io, event& entry) {
  io("time", entry.time);
  io("event", entry.name);
  io("generation", entry.generation);
}

inline std::string event_line(const event& entry) {
  auto line = json_writer::write(entry);
  for (const auto& field : entry.fields) {
    if (is_reserved_field(field.first)) continue;
    std::visit([&](const auto& value) { json_writer{&line}(field.first, value); }, field.second);
  }
  return to_line(line) + "\n";
}

/// Nothing if the line is no event. Fields of a type that events do not have are left out.
inline std::optional<event> parse_event(const std::string& text) try {
  const auto line = json::parse(text);
  event entry;
  json_reader::read(line, entry);
  for (const auto& [name, value] : line.get_ref<const json::object_t&>()) {
    if (is_reserved_field(name)) continue;
    if (value.is_number_integer()) {
      json_reader::read(value, entry.fields[name].emplace<std::int64_t>());
    } else if (value.is_number_float()) {
      json_reader::read(value, entry.fields[name].emplace<double>());
    } else if (value.is_string()) {
      json_reader::read(value, entry.fields[name].emplace<std::string>());
    } else if (value.is_array() && (value.empty() || value[0].is_object())) {
      json_reader::read(value, entry.fields[name].emplace<std::vector<member>>());
    }
  }
  return entry;
} catch (const json::exception&) {
  return std::nullopt;
}

inline version step_of(const event& entry) {
  return {entry.generation, static_cast<std::int64_t>(entry.number("step"))};
}

/// Visits the events at the ends of the files that can hold `generation` or later: the last two
/// pages of each writer. With no generation, it goes back only as far as the newest step could lie.
inline void for_each_recent_event(const any_store& run, std::optional<std::int64_t> generation,
                                  const std::function<void(const event&)>& visit) {
  constexpr std::uint64_t tail_bytes = 256 << 10;
  auto oldest = generation.value_or(0);
  std::string stem;
  int pages_of_stem = 0;
  for (auto names = run.list("events"); !names.empty(); names.pop_back()) {
    // No file holds an event of a later generation than it is named for.
    if (names.back() < fmt::format("{:08}", oldest)) break;
    const auto later_stem = std::exchange(stem, names.back().substr(0, names.back().find('.')));
    pages_of_stem = stem == later_stem ? pages_of_stem + 1 : 1;
    if (pages_of_stem > 2) continue;
    std::istringstream lines{read_text(run, "events/" + names.back(), tail_bytes).value_or("")};
    for (std::string line; std::getline(lines, line);) {
      const auto entry = parse_event(line);
      if (!entry) continue;
      if (!generation && entry->name == "step") oldest = std::max(oldest, entry->generation);
      visit(*entry);
    }
  }
}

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
      pages_.push_back({fmt::format("{}.{:06}.jsonl", stem, begun_++), {}});
      stem_ = stem;
    }
    pages_.back().lines += lines;
    is_stored_ = upload(run);
  }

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
