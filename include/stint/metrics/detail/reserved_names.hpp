#pragma once

#include <string>
#include <string_view>

#include <stint/core/error.hpp>
#include <stint/metrics/event_queries.hpp>

namespace stint::detail {

inline bool is_reserved_field(std::string_view name) {
  return name == "time" || name == "event" || name == "generation";
}

/// Refuses an event of the user's that readers of the log would take for one of the library's.
inline void require_unreserved(const event& news) {
  if (is_reserved_event(news.name)) {
    throw config_error{"the event name '" + news.name + "' is stint's own; choose another"};
  }
  for (const auto& field : news.fields) {
    if (!is_reserved_field(field.first)) continue;
    throw config_error{"every event has a field '" + field.first + "'; give that of '" + news.name +
                       "' another name"};
  }
}

}  // namespace stint::detail
