#pragma once

#include <string_view>

#include <stint/core/error.hpp>
#include <stint/metrics/event_queries.hpp>

namespace stint::detail {

inline bool is_reserved_field(std::string_view name) {
  return name == "time" || name == "event" || name == "generation";
}

/// Refuses an event of the user's that readers of the log would take for one of the library's.
inline void require_unreserved(const event& entry) {
  if (is_reserved_event(entry.name)) {
    throw config_error{"the event name '" + entry.name + "' is stint's own; choose another"};
  }
  for (const auto& field : entry.fields) {
    if (!is_reserved_field(field.first)) continue;
    throw config_error{"every event has a field '" + field.first + "'; give that of '" +
                       entry.name + "' another name"};
  }
}

}  // namespace stint::detail
