#pragma once

#include <compare>
#include <cstdint>

namespace stint {

/// Names a training state: its step count, and the generation that produced it. A later
/// generation is newer even at a lower step, because it has abandoned the steps in between.
struct version {
  std::int64_t generation = 0;
  std::int64_t step = 0;

  auto operator<=>(const version&) const = default;
};

}  // namespace stint
