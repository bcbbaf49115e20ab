#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stint/comm/fixed_point.hpp>
#include <stint/core/layout.hpp>
#include <stint/core/view.hpp>

// How a model is described to `sharded_parameters`, and what its callbacks are given.
namespace stint {

/// One tensor of weights. `where` needs a shape. Under tensor, pipeline or expert parallelism it
/// also says which part this rank computes with, as it would for `state::add`.
struct parameter {
  std::string name;
  layout where{};

  bool operator==(const parameter&) const = default;
};

/// The mesh axes whose ranks compute with the same parameters on different data.
struct data_axes {
  std::string shard = "data";  ///< Its ranks divide the parameters. Empty for none.
  std::string replica{};       ///< Its ranks hold copies of a shard. Empty for none.

  bool operator==(const data_axes&) const = default;
};

/// Parameters that are gathered together, such as a layer's.
struct parameter_unit {
  std::vector<parameter> parameters;
  data_axes axes{};
  /// It keeps its gathered weights until the next update, and sums its gradient over the ranks only
  /// in a step's last pass. That saves traffic and takes memory. A pass may visit it repeatedly.
  bool stays_gathered = false;
  /// It is a copy of tied weights that another pipeline stage owns, updates and saves.
  bool is_borrowed = false;

  bool operator==(const parameter_unit&) const = default;
};

struct sharding_options {
  /// The optimizer's arrays. For "exp_avg", a parameter "w" gets the fp32 tensor "exp_avg.w".
  std::vector<std::string> optimizer_state{};
  /// What weights are gathered in, and what the backward pass writes: fp32, bf16 or fp16.
  dtype weight_type = dtype::f32;
  dtype gradient_type = dtype::f32;
  /// Adds the passes' gradients in this format, so that no sum depends on which rank made which.
  std::optional<fixed_point> exact{};

  bool operator==(const sharding_options&) const = default;
};

/// A unit's whole weights, for one visit of a pass. The memory is the device's.
struct gathered_unit {
  std::size_t unit;
  std::size_t visit;  ///< The place in the pass's order.
  const_view all_weights;
  view all_gradients;                   ///< Empty in a forward pass. It starts as zeros.
  std::span<const flat_range> extents;  ///< Where each parameter lies in those two.

  const_view weights(std::size_t parameter) const { return part_of(all_weights, parameter); }
  view gradient(std::size_t parameter) const { return part_of(all_gradients, parameter); }

 private:
  template <class View>
  View part_of(View all, std::size_t parameter) const {
    if (parameter >= extents.size()) {
      throw config_error{"unit " + std::to_string(unit) + " has no parameter " +
                         std::to_string(parameter)};
    }
    if (all.data() == nullptr) return all;
    const auto [begin, end] = extents[parameter];
    return all.slice(static_cast<std::size_t>(begin), static_cast<std::size_t>(end - begin));
  }
};

/// The elements of one parameter that this rank updates. The memory is the device's.
struct parameter_shard {
  std::string name;
  layout where;      ///< As in the state.
  flat_range range;  ///< Among the elements that `gathered_unit::weights` gives.
  std::span<float> weights;
  std::span<const float> gradient;  ///< Summed over the passes and the ranks.
  std::vector<std::span<float>> optimizer_state;
};

}  // namespace stint
