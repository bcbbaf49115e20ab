#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include <stint/core/detail/block.hpp>
#include <stint/core/error.hpp>

namespace stint::detail {

using json = nlohmann::json;

/// One line. Bytes that are not UTF-8, as in a host name or a path, are replaced.
inline std::string to_line(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

template <class T>
json or_null(const std::optional<T>& value) {
  return value ? json(*value) : json{};
}

template <class T>
void read_optional(const json& source, std::optional<T>& value) {
  if (!source.is_null()) source.get_to(value.emplace());
}

inline void to_json(json& out, const piece& part) {
  out["name"] = part.name;
  out["dtype"] = std::string{name_of(part.type)};
  out["shape"] = part.shape;
  out["offsets"] = part.region.offsets;
  out["extents"] = part.region.extents;
}

inline void from_json(const json& in, piece& part) {
  in.at("name").get_to(part.name);
  in.at("shape").get_to(part.shape);
  in.at("offsets").get_to(part.region.offsets);
  in.at("extents").get_to(part.region.extents);
  const auto type = dtype_named(in.at("dtype").get<std::string>());
  if (!type || !is_valid_shape(part.shape) || !fits(part.region, part.shape)) {
    throw damage_error{"tensor '" + part.name + "' has an impossible dtype, shape or region"};
  }
  part.type = *type;
}

}  // namespace stint::detail
