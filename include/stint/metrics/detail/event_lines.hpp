#pragma once

#include <algorithm>
#include <bitset>
#include <charconv>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include <stint/core/detail/json.hpp>
#include <stint/core/event.hpp>
#include <stint/metrics/detail/reserved_names.hpp>

// An event as a line of the log, which is one JSON object.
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

/// Reads a line as `event_line` spells it, if its strings are ASCII without escapes. Nearly all of
/// a log is such lines, and this is several times as fast as the JSON library, which gets the
/// others.
class plain_line_parser {
 public:
  explicit plain_line_parser(std::string_view line) : rest_{line} {}

  std::optional<event> parse() {
    event entry{.time = 0};
    for (std::string_view name; skip(name.empty() ? "{" : ",");) {
      if (!read(name) || name.empty() || !skip(":") || !read_field(name, entry))
        return std::nullopt;
    }
    if (!required_.all() || (rest_ != "}" && rest_ != "}\n")) return std::nullopt;
    return entry;
  }

 private:
  bool skip(std::string_view expected) {
    if (!rest_.starts_with(expected)) return false;
    rest_.remove_prefix(expected.size());
    return true;
  }

  bool is_digit(std::size_t at) const {
    return at < rest_.size() && rest_[at] >= '0' && rest_[at] <= '9';
  }

  /// The length of the number that comes next, up to its fraction or exponent. 0 if JSON would not
  /// take the number, as with `inf`, `01` and `1.`.
  std::size_t whole_part() const {
    const std::size_t first = rest_.starts_with('-') ? 1 : 0;
    auto end = first;
    while (is_digit(end)) ++end;
    const bool is_padded = end > first + 1 && rest_[first] == '0';
    const bool lacks_fraction = rest_.substr(end).starts_with('.') && !is_digit(end + 1);
    return end == first || is_padded || lacks_fraction ? 0 : end;
  }

  template <class Number>
    requires std::is_arithmetic_v<Number>
  bool read(Number& into) {
    if (whole_part() == 0) return false;
    const auto [end, problem] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), into);
    rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
    return problem == std::errc{};
  }

  template <std::convertible_to<std::string_view> Text>
  bool read(Text& into) {
    if (!skip("\"")) return false;
    const auto is_plain = [](char each) {
      return each >= ' ' && each <= '~' && each != '"' && each != '\\';
    };
    const std::string_view text{rest_.begin(), std::ranges::find_if_not(rest_, is_plain)};
    rest_.remove_prefix(text.size());
    into = text;
    return skip("\"");
  }

  bool read(std::vector<member>& into) {
    while (!skip("]")) {
      if (!into.empty() && !skip(",")) return false;
      auto& who = into.emplace_back();
      const bool is_read = skip(R"({"host":)") && read(who.host) && skip(R"(,"pid":)") &&
                           read(who.pid) && skip(R"(,"rank":)") && read(who.rank) && skip("}");
      if (!is_read) return false;
    }
    return true;
  }

  bool read_required(std::size_t which, auto& into) {
    required_.set(which);
    return read(into);
  }

  bool read_field(std::string_view name, event& entry) {
    if (name == "time") return read_required(0, entry.time);
    if (name == "event") return read_required(1, entry.name);
    if (name == "generation") return read_required(2, entry.generation);
    auto& value = entry.fields.try_emplace(entry.fields.end(), std::string{name})->second;
    if (skip("[")) return read(value.emplace<std::vector<member>>());
    if (rest_.starts_with('"')) return read(value.emplace<std::string>());
    const auto after = rest_.substr(whole_part());
    const bool is_whole = after.starts_with(',') || after.starts_with('}');
    return is_whole ? read(value.emplace<std::int64_t>()) : read(value.emplace<double>());
  }

  std::string_view rest_;
  std::bitset<3> required_;  ///< Which of the fields that every event has were read.
};

/// Nothing if the line is no event. Fields of a type that events do not have are left out.
inline std::optional<event> parse_event(std::string_view text) try {
  if (auto entry = plain_line_parser{text}.parse()) return entry;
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

inline bool is_blank_line(std::string_view line) {
  return line.find_first_not_of(" \t\r\n") == std::string_view::npos;
}

}  // namespace stint::detail
