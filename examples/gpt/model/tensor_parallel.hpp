#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <stint/core/box.hpp>
#include <stint/core/mesh.hpp>

namespace gpt {

/// --tensor-parallel: how many ranks share the heads and the MLP of each block, as in Megatron-LM.
struct tensor_split {
  std::size_t ranks = 1;
  /// For --exact, since an all-reduce may add in another order once ranks have changed hosts.
  bool adds_in_rank_order = false;
};

/// How those ranks, or the expert ranks, divide a parameter. Along `dimension` it has some
/// `sections`, such as queries, keys and values, and each rank holds an equal part of each. With
/// none, all hold all of it.
struct cut {
  std::size_t dimension = 0;
  std::size_t sections = 0;

  bool divides() const { return sections > 0; }

  /// What `rank` holds, in the order in which it stores it.
  std::vector<stint::box> boxes(const stint::dims& shape, stint::position rank) const {
    stint::box part{stint::dims(shape.size()), shape};
    if (!divides()) return {part};
    const auto section = shape[dimension] / static_cast<std::int64_t>(sections);
    part.extents[dimension] = section / rank.count;
    part.offsets[dimension] = section / rank.count * rank.index;
    std::vector<stint::box> parts;
    for (; parts.size() < sections; part.offsets[dimension] += section) parts.push_back(part);
    return parts;
  }
};

}  // namespace gpt
