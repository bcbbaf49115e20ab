#pragma once

#include "gradient_norm.hpp"
#include "kernels.hpp"

namespace gpt {

/// Adds to each granule's part the squares of those of its elements that lie in [begin, end).
struct add_squares {
  static constexpr std::size_t granule = partition::granule;
  const float* x;
  std::size_t begin;
  std::size_t end;
  double* parts;

  std::size_t rows() const { return (end - 1) / granule + 1 - begin / granule; }

  STINT_HOST_DEVICE void operator()(auto team, std::size_t row) const {
    const auto index = begin / granule + row;
    const auto from = row == 0 ? begin : index * granule;
    const auto to = end < (index + 1) * granule ? end : (index + 1) * granule;
    const float sum = team.sum(to - from, kernels::product<float>{x + from, x + from});
    team.each(1, [&](std::size_t /*only*/) { parts[index] += sum; });
  }
};

template <class Engine>
gradient_norm<Engine>::gradient_norm(Engine& engine, const model<Engine>& target)
    : engine_{&engine},
      model_{&target},
      granules_{(target.values().size() - 1) / partition::granule + 1},
      parts_{engine.device(), granules_ * target.tensor_ranks()} {}

template <class Engine>
stint::view gradient_norm<Engine>::find_parts(stretch mine, int tensor_rank) {
  engine_->for_each(parts_.size(), kernels::clear<double>{parts_.data()});
  const auto include = [&](stretch some) {
    if (some.count == 0) return;
    const add_squares kernel{model_->gradients().data(), some.first, some.end(),
                             parts_.data() + granules_ * static_cast<std::size_t>(tensor_rank)};
    engine_->for_each_row(kernel.rows(), kernel);
  };
  if (tensor_rank == 0) {
    include(mine);
  } else {  // What all tensor ranks hold counts once.
    for (const auto& each : model_->parameters()) {
      if (each.split.divides()) include(mine.within(each.elements()));
    }
  }
  return parts_;
}

template <class Engine>
// NOLINTNEXTLINE(readability-non-const-parameter): a kernel writes to it.
void gradient_norm<Engine>::add_parts_to(double* total) {
  engine_->for_each_row(1, kernels::add_parts{parts_.data(), parts_.size(), total});
}

}  // namespace gpt
