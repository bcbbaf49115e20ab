#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <stint/core/detail/json.hpp>
#include <stint/core/event.hpp>
#include <stint/core/version.hpp>

namespace stint::detail {

inline std::string event_line(const event& news) {
  json out;
  for (const auto& [name, value] : news.fields) {
    auto& field = out[name];
    if (const auto* whole = std::get_if<std::int64_t>(&value)) field = *whole;
    if (const auto* real = std::get_if<double>(&value)) field = *real;
    if (const auto* text = std::get_if<std::string>(&value)) field = *text;
    if (const auto* members = std::get_if<std::vector<member>>(&value)) {
      field = json::array();
      for (const auto& each : *members) {
        auto& entry = field.emplace_back();
        entry["rank"] = each.rank;
        entry["host"] = each.host;
        entry["pid"] = each.pid;
      }
    }
  }
  out["time"] = news.time;
  out["event"] = news.name;
  out["generation"] = news.generation;
  return to_line(out) + "\n";
}

/// Fields of a type that events do not have are left out.
inline std::optional<event> parse_event(const std::string& line) try {
  auto in = json::parse(line);
  event news{in.at("event"), in.at("generation"), {}, in.at("time")};
  for (const char* common : {"event", "generation", "time"}) in.erase(common);
  for (const auto& [name, value] : in.get_ref<const json::object_t&>()) {
    if (value.is_number_integer()) news.fields[name] = value.get<std::int64_t>();
    if (value.is_number_float()) news.fields[name] = value.get<double>();
    if (value.is_string()) news.fields[name] = value.get<std::string>();
    if (!value.is_array()) continue;
    std::vector<member> members;
    for (const auto& each : value) {
      if (each.contains("pid"))
        members.push_back({each.at("rank"), each.at("host"), each.at("pid")});
    }
    news.fields[name] = std::move(members);
  }
  return news;
} catch (const json::exception&) {
  return std::nullopt;
}

inline version step_of(const event& news) {
  return {news.generation, static_cast<std::int64_t>(news.number("step"))};
}

}  // namespace stint::detail
