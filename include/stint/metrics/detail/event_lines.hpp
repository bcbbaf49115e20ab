#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <stint/core/detail/json.hpp>
#include <stint/core/event.hpp>
#include <stint/core/version.hpp>
#include <stint/metrics/detail/reserved_names.hpp>

// The format of the event log: one JSON object on each line.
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

}  // namespace stint::detail
