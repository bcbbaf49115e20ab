#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include <stint/core/event.hpp>

// Questions that a reader of the event log asks about one event.
namespace stint {

/// Whether events of this name are the library's. All others are the user's.
inline bool is_reserved_event(std::string_view name) {
  // The list is closed, since programs may use any other name. A new event takes the prefix.
  static constexpr auto names = std::to_array<std::string_view>(
      {"action",     "admission", "checkpoint", "command",    "communicator", "damage",
       "departure",  "dump",      "fatal",      "fault",      "finding",      "finish",
       "generation", "interval",  "lag",        "preemption", "quarantine",   "rejected",
       "restore",    "snapshots", "step",       "upgrade",    "waiting",      "warning"});
  return std::ranges::count(names, name) > 0 || name.starts_with("stint.");
}

/// A field that counts something, such as `step`. The result is never negative and never overflows,
/// whatever a damaged log holds, and is 0 if the field is missing.
inline std::int64_t count_in(const event& entry, const char* field) {
  return static_cast<std::int64_t>(std::clamp(entry.number(field), 0.0, 1e18));
}

/// Whether the event is a rollback that was carried out, which abandons the steps after its `step`.
inline bool is_rollback(const event& entry) {
  return entry.name == "command" && entry.text("name") == "rollback" &&
         entry.text("refused").empty();
}

}  // namespace stint
