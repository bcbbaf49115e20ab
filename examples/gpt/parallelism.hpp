// How a run divides the model and the batch among its ranks.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <stint/core/mesh.hpp>
#include <stint/parallel/parameters.hpp>

#include "gpt/model/weights.hpp"

namespace gpt {

/// The flags of these names. `train_gpt --help` explains them.
struct parallelism {
  bool zero = false;
  bool fsdp = false;
  int shard_ranks = 0;
  int tensor_ranks = 1;
  int pipeline_ranks = 1;
  int interleave = 1;
  int micro_batches = 1;
  int expert_ranks = 1;
  bool exact = false;

  int stages() const { return pipeline_ranks * interleave; }

  /// The mesh with `middle` for the data ranks. Tensor ranks are innermost, and so the nearest.
  std::vector<stint::axis> mesh_around(std::vector<stint::axis> middle) const {
    if (pipeline_ranks > 1) middle.insert(middle.begin(), {"pipeline", pipeline_ranks});
    if (tensor_ranks > 1) middle.push_back({"tensor", tensor_ranks});
    return middle;
  }

  std::vector<stint::axis> axes() const { return mesh_around({{"data"}}); }

  /// HSDP and experts each divide the data ranks in a way of their own.
  std::vector<std::vector<stint::axis>> overlays(const architecture& shape) const {
    std::vector<std::vector<stint::axis>> meshes;
    if (shard_ranks > 0) meshes.push_back(mesh_around({{"replica"}, {"shard", shard_ranks}}));
    if (shape.experts > 0)
      meshes.push_back(mesh_around({{"expert_data"}, {"expert", expert_ranks}}));
    return meshes;
  }

  /// The parts that a pipeline stage runs, in the order of a forward pass.
  std::vector<part> parts_of(int stage, const architecture& shape) const {
    std::vector<part> parts;
    if (stage == 0) parts.push_back({part::embedding});
    const auto layers = stint::position{stage, stages()}.share_of(std::int64_t(shape.layers));
    for (auto layer = std::size_t(layers.begin); layer < std::size_t(layers.end); ++layer) {
      parts.push_back({part::block, layer});
      if (shape.experts > 0) parts.push_back({part::experts, layer});
    }
    if (stage + 1 == stages()) parts.push_back({part::head});
    return parts;
  }

  /// Describes a part's weights to stint. Their names and shapes never change, so a run can resume
  /// with other ranks and flags.
  stint::parameter_unit unit_of(part which, const architecture& shape,
                                const stint::mesh& mesh) const {
    const bool is_of_experts = which.what == part::experts;
    const std::string cut_by = is_of_experts ? "expert" : "tensor";
    const bool is_cut = (is_of_experts ? expert_ranks : tensor_ranks) > 1;
    stint::parameter_unit unit{
        .parameters = {},
        .axes = data_axes(is_of_experts),
        .stays_gathered = !fsdp || which.what == part::embedding || which.what == part::head,
        .is_borrowed = which.what == part::head};
    for (const auto& each : parameters_of(which, shape)) {
      stint::layout where{.shape = each.shape, .region = cut{}.boxes(each.shape, {})};
      if (pipeline_ranks > 1) where.split_over.emplace_back("pipeline");
      if (is_cut && each.split.divides()) {
        where.region = each.split.boxes(each.shape, mesh.along(cut_by));
        where.split_over.push_back(cut_by);
      }
      unit.parameters.push_back({each.name, where});
    }
    return unit;
  }

 private:
  stint::data_axes data_axes(bool is_of_experts) const {
    const std::string all = is_of_experts ? "expert_data" : "data";
    if (!zero && !fsdp) return {.shard = "", .replica = all};
    if (shard_ranks > 0 && !is_of_experts) return {.shard = "shard", .replica = "replica"};
    return {.shard = all};
  }
};

}  // namespace gpt
