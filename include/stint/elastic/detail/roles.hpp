#pragma once

#include <string>

#include <stint/core/mesh.hpp>

namespace stint::detail {

/// Whether ranks along that axis hold different parts of the model, rather than different data.
inline bool divides_model(const mesh& ranks, const std::string& axis) {
  return !ranks.is_elastic(axis) && axis != "data";
}

/// The same on all ranks that hold the same part of the model, and so do the same with their data.
inline std::string role_in(const mesh& ranks) {
  std::string role;
  for (const auto& [name, size] : ranks.axes()) {
    if (divides_model(ranks, name)) role += " " + std::to_string(ranks.along(name).index);
  }
  return role;
}

}  // namespace stint::detail
