#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/parallel/expert_dispatch.hpp>
#include <stint/parallel/pipeline.hpp>
#include <stint/parallel/sharded_parameters.hpp>

#include "gpt/model/loss_sum.hpp"
#include "gpt/parallelism.hpp"

namespace gpt {

/// The model as it lies across one generation's ranks. It passes a batch through the pipeline's
/// stages in micro-batches, and gives each part of the model its gathered weights. All ranks make
/// the same calls, each data rank with its own sequences, which may be none.
template <class Engine>
class parallel_model {
  using communicator = typename Engine::communicator;

 public:
  /// Makes `parameters` hold this rank's shards. `sequences` is the size of a whole batch.
  parallel_model(auto& gen, const parallelism& layout, std::int64_t sequences,
                 model<Engine>& arithmetic, stint::sharded_parameters<communicator>& parameters)
      : model_{&arithmetic},
        parameters_{&parameters},
        layout_{layout},
        mesh_{gen.mesh()},
        world_{&gen.world()} {
    const auto& shape = model_->shape();
    // A product's bits change with its shape, so --exact passes the sequences one by one.
    const auto share = static_cast<int>((sequences - 1) / mesh_.along("data").count + 1);
    micro_batches_ = layout.exact ? share : layout.micro_batches;
    room_.sequences = static_cast<std::size_t>((share - 1) / micro_batches_) + 1;
    room_.blocks = (shape.layers - 1) / static_cast<std::size_t>(layout.stages()) + 1;

    if (layout.pipeline_ranks > 1) {
      pipeline_.emplace(
          gen.group("pipeline"),
          stint::one_forward_one_backward(layout.pipeline_ranks, micro_batches_, layout.interleave),
          room_.sequences * shape.context * shape.width, stint::dtype::f32);
      room_.slots = static_cast<std::size_t>(pipeline_->slots());
    } else if (!layout.exact) {  // Validation is faster in larger batches.
      room_.sequences = std::max(room_.sequences, std::min<std::size_t>(1024 / shape.context, 16));
    }
    if (shape.experts > 0) {
      experts_.emplace(gen.group("expert"),
                       stint::expert_layout{int(shape.experts), int(shape.top_k()), shape.width,
                                            stint::dtype_of<typename Engine::real>});
    }
    parameters.join(gen, stream(), plan_units(pipeline_ ? pipeline_->stages() : std::vector{0}));
    room_.has_head = stages_.contains(last_stage());
    model_->join(layout.tensor_ranks > 1 ? &gen.group("tensor") : nullptr,
                 experts_ ? &*experts_ : nullptr);
    model_->reserve(room_);
  }

  parallel_model(const parallel_model&) = delete;
  parallel_model& operator=(const parallel_model&) = delete;
  ~parallel_model() = default;

  /// The most sequences that a call takes from one data rank.
  std::size_t capacity() const { return room_.sequences * std::size_t(micro_batches_); }

  /// Gives the parameters random weights, which depend on the seed alone.
  void initialise(std::uint64_t seed) {
    parameters_->initialise(stream(), [&](const stint::parameter_shard& shard) {
      const auto values = draw(described_.at(shard.name),
                               std::get<std::vector<stint::box>>(shard.where.region), seed);
      model_->device().copy(shard.weights.data(), values.data() + shard.range.begin,
                            shard.weights.size_bytes(), stream());
      stream().synchronize();
    });
  }

  void forward(const batch& text, loss_sum<Engine>& loss) {
    run(text, 0, [&] { loss.add(*model_); });
  }

  /// Also leaves the parameters with the gradient of `scale` times the loss, summed over the ranks.
  void forward_backward(const batch& text, float scale, loss_sum<Engine>& loss) {
    parameters_->discard_gradients();  // Those of an earlier try at this step.
    run(
        text, scale, [&] { loss.add(*model_); },
        [&](const stage& own) {
          const auto compute = [&](const auto& unit) { model_->backward(own.back(unit), unit); };
          parameters_->backward(own.backward, stream(), compute, micro_batches_);
        });
    if (pipeline_ && tied_)
      pipeline_->add_tied(parameters_->gradient_of(*tied_, stream()), last_stage(), 0, stream());
  }

  /// For comparing replicas: the gradients of this replica's sequences alone, of all this rank's
  /// units added together. It waits for them.
  auto& local_gradient(const batch& text, float scale) {
    bool is_first = true;
    run(text, scale, {}, [&](const stage& own) {
      if (std::exchange(is_first, false)) model_->clear_result(largest_unit_);
      parameters_->forward(own.backward, stream(), [&](const auto& unit) {
        model_->backward_into_result(own.back(unit), unit);
      });
    });
    wait();
    return model_->result();
  }

  /// The logits of one sequence's inputs from `first` on. All ranks give the same, and get them.
  std::vector<float> logits(const batch& text, std::size_t first = 0) {
    model_->clear_result((text.inputs.size() - first) * model_->shape().vocabulary);
    const auto contribute = [&] {
      if (layout_.tensor_ranks == 1 || mesh_.along("tensor").index == 0)
        model_->copy_logits_to_result(first);
    };
    const bool computes = mesh_.along("data").index == 0;
    run(computes ? text : batch{text.length}, 0, contribute, {}, /*micro_batches=*/1);
    world_->all_reduce(model_->result().view(), stream());
    wait();
    const auto found = model_->result().read(stream());
    return {found.begin(), found.end()};
  }

  /// Waits for all that is queued, and throws if a collective has failed.
  void wait() { world_->wait(stream()); }

 private:
  /// One of this rank's pipeline stages.
  struct stage {
    std::vector<part> parts{};
    std::vector<std::size_t> forward{};  ///< Their units.
    std::vector<std::size_t> backward{};

    part back(const stint::gathered_unit& unit) const { return parts.end()[-1 - int(unit.visit)]; }
  };

  auto& stream() const { return model_->stream(); }
  int last_stage() const { return layout_.stages() - 1; }

  /// The embedding and the head share a unit, which the last pipeline rank borrows from the first.
  std::vector<stint::parameter_unit> plan_units(const std::vector<int>& own_stages) {
    std::vector<stint::parameter_unit> units;
    for (const int index : own_stages) {
      auto& own = stages_[index] = {layout_.parts_of(index, model_->shape())};
      for (const auto each : own.parts) {
        const bool is_tied = each.what == part::embedding || each.what == part::head;
        own.forward.push_back(is_tied ? tied_.value_or(units.size()) : units.size());
        if (is_tied) tied_ = own.forward.back();
        if (own.forward.back() < units.size()) continue;
        units.push_back(layout_.unit_of(each, model_->shape(), mesh_));
        for (const auto& one : parameters_of(each, model_->shape()))
          described_.emplace(one.name, one);
      }
      own.backward.assign(own.forward.rbegin(), own.forward.rend());
    }
    return units;
  }

  /// Without a pipeline, a forward pass alone may be in fewer `micro_batches` than usual.
  void run(const batch& text, float scale, const std::function<void()>& after_head,
           const std::function<void(const stage&)>& find_gradients = {}, int micro_batches = 0) {
    if (pipeline_ || micro_batches == 0) micro_batches = micro_batches_;
    const auto forward = [&](const stint::stage_work& work) {
      const auto& own = stages_.at(work.stage);
      model_->begin_forward(std::size_t(work.slot), text.share({work.micro_batch, micro_batches}),
                            scale, work.in);
      parameters_->forward(own.forward, stream(), [&](const auto& unit) {
        largest_unit_ = std::max(largest_unit_, unit.all_weights.count());
        model_->forward(own.parts[unit.visit], unit);
      });
      model_->end_pass(work.out);
      if (work.stage == last_stage() && after_head) after_head();
    };
    const auto backward = [&](const stint::stage_work& work) {
      model_->begin_backward(std::size_t(work.slot), work.in);
      find_gradients(stages_.at(work.stage));
      model_->end_pass(work.out);
    };

    if (!pipeline_) {
      for (int i = 0; i < micro_batches; ++i) {
        const stint::stage_work only{.stage = 0, .micro_batch = i, .slot = 0, .in = {}, .out = {}};
        forward(only);
        if (find_gradients) backward(only);
      }
      return;
    }
    if (tied_) pipeline_->copy_tied(parameters_->weights_of(*tied_), 0, last_stage(), stream());
    find_gradients ? pipeline_->run(stream(), forward, backward)
                   : pipeline_->run(stream(), forward);
  }

  model<Engine>* model_;
  stint::sharded_parameters<communicator>* parameters_;
  parallelism layout_;
  stint::mesh mesh_;
  communicator* world_;
  int micro_batches_;
  gpt::capacity room_;
  std::map<int, stage> stages_;
  std::map<std::string, parameter> described_;
  std::optional<std::size_t> tied_;  ///< The unit of the embedding and the head, if it is here.
  std::size_t largest_unit_ = 0;
  std::optional<stint::pipeline<communicator>> pipeline_;
  std::optional<stint::expert_dispatch<communicator>> experts_;
};

}  // namespace gpt
