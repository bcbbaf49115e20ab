#pragma once

#include <cstdint>

namespace stint {

struct dense_transformer {
  std::int64_t parameters = 0;  ///< Without the position embeddings.
  std::int64_t layers = 0;
  std::int64_t width = 0;  ///< Heads times the width of a head.
  std::int64_t context = 0;
};

/// Forward and backward, as appendix B of the PaLM paper counts them. Recomputation is left out.
constexpr double flops_per_token(const dense_transformer& model) {
  return static_cast<double>(6 * model.parameters +
                             12 * model.layers * model.width * model.context);
}

}  // namespace stint
