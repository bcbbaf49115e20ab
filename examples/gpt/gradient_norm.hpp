#pragma once

#include "model.hpp"
#include "partition.hpp"

namespace gpt {

/// The norm of a gradient that several ranks hold in pieces, with bits that do not depend on the
/// partition. Each granule's squares are summed by one rank, and the granules in a fixed order.
/// Each engine's source file compiles it, from gradient_norm.ipp.
template <class Engine>
class gradient_norm {
 public:
  gradient_norm(Engine& engine, const model<Engine>& target);

  /// Sums the granules of `mine`. All others are zero, so an all-reduce fills them in exactly.
  stint::view find_parts(stretch mine, int tensor_rank = 0);

  /// Adds the norm's square to `total`, on the device.
  void add_parts_to(double* total);

 private:
  Engine* engine_;
  const model<Engine>* model_;
  std::size_t granules_;
  stint::buffer<double> parts_;  ///< `granules_` for each tensor rank.
};

}  // namespace gpt
