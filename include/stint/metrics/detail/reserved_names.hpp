#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include <stint/core/error.hpp>
#include <stint/core/event.hpp>

namespace stint::detail {

/// Closed, since programs may use any other name. A new event takes `reserved_prefix`.
inline constexpr auto reserved_events = std::to_array<std::string_view>(
    {"action",     "admission", "checkpoint", "command",    "communicator", "damage",
     "departure",  "dump",      "fatal",      "fault",      "finding",      "finish",
     "generation", "interval",  "lag",        "preemption", "quarantine",   "rejected",
     "restore",    "snapshots", "step",       "upgrade",    "waiting",      "warning"});

inline constexpr std::string_view reserved_prefix = "stint.";

inline bool is_reserved_field(std::string_view name) {
  return name == "time" || name == "event" || name == "generation";
}

/// Refuses an event of the user's that readers of the log would take for one of the library's.
inline void require_unreserved(const event& news) {
  if (std::ranges::count(reserved_events, news.name) > 0 ||
      news.name.starts_with(reserved_prefix)) {
    throw config_error{"the event name '" + news.name + "' is stint's own; choose another"};
  }
  for (const auto& field : news.fields) {
    if (!is_reserved_field(field.first)) continue;
    throw config_error{"every event has a field '" + field.first + "'; give that of '" + news.name +
                       "' another name"};
  }
}

}  // namespace stint::detail
