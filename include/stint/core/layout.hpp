#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <stint/core/box.hpp>

namespace stint {

/// Which part of a global tensor a rank holds. The default is a whole, replicated vector.
struct layout {
  /// The global shape. Empty means a vector as long as the view.
  dims shape{};
  /// The default is the whole tensor. Several boxes lie one after another in the view.
  std::variant<std::monostate, box, flat_range, std::vector<box>> region{};
  /// The mesh axes along which ranks hold different parts. Along the others they hold copies.
  std::vector<std::string> split_over{};
  /// Narrows the region to these of its elements, as ZeRO divides a tensor-parallel shard.
  std::optional<flat_range> slice{};

  bool operator==(const layout&) const = default;
};

}  // namespace stint
