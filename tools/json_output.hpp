#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

// What the subcommands share for their `--json` output.

using nlohmann::json;

/// Writes a value as one line. Bytes that are not UTF-8, as in a host's name, are replaced.
inline std::string json_text(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

inline void print_json(const json& value) { fmt::print("{}\n", json_text(value)); }

inline json number_or_null(std::optional<double> number) { return number ? json(*number) : json(); }
