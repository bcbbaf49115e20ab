// A mixture of experts in the place of a block's MLP. A router sends each token to its two
// likeliest experts, and their outputs are added to the residual stream, weighted by those
// probabilities.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <stint/device/buffer.hpp>
#include <stint/parallel/expert_dispatch.hpp>

#include "gpt/model/expert_kernels.hpp"
#include "gpt/model/layers.hpp"

namespace gpt {

/// A block's router and experts, and what their backward pass needs.
template <class Real>
struct mixture {
  weights<Real> router;
  linear<Real> expand;  ///< Of all this rank's experts, one after another.
  linear<Real> contract;

  // For each of this rank's tokens.
  float* probabilities = nullptr;
  float* dprobabilities = nullptr;
  std::int32_t* choices = nullptr;
  Real* results = nullptr;  ///< One for each choice. The backward pass puts their gradients here.

  stint::expert_routing routing;
  /// For each row that this rank's experts get: its input, its hidden layer, and GELU's slope.
  stint::buffer<Real> of_experts{nullptr, 0};
};

/// A mixture's passes, for one batch. A rank without tokens takes part too, for its experts' sake.
template <class Engine>
class expert_layers {
  using real = typename Engine::real;
  using dispatch = stint::expert_dispatch<typename Engine::communicator>;

 public:
  expert_layers(Engine& engine, dispatch& experts, const architecture& shape,
                const workspace<real>& shared, std::size_t tokens, std::size_t length)
      : engine_{&engine},
        dispatch_{&experts},
        shape_{shape},
        at_{shared},
        rows_{tokens},
        length_{length} {}

  void forward_router(const mixture<real>& m, real* x) const {
    engine_->multiply({x, rows_, shape_.width}, router_of(m.router.value),
                      matrices<float>{m.probabilities, rows_, shape_.experts});
    engine_->for_each_row(rows_, kernels::choose_experts{table_of(m)});
  }

  void forward_experts(mixture<real>& m, real* x) const {
    const auto w = shape_.width;
    m.routing = dispatch_->route(std::span{m.choices, rows_ * shape_.top_k()}, engine_->stream());
    make_room(m);
    run(m, std::span{x, rows_ * w}, results_at(m.results), [&](const expert& one) {
      engine_->device().copy(one.input, one.in, one.rows * w * sizeof(real), engine_->stream());
      one.pass.fan_out(one.expand, one.input, one.hidden);
      engine_->for_each(one.rows * 4 * w, kernels::gelu<real>{one.hidden, one.slope});
      one.pass.fan_out(one.contract, one.hidden, one.out);
    });
    engine_->for_each_row(rows_, kernels::mix_results<real>{table_of(m), m.results, at_.residual});
  }

  /// Leaves the gradient of the input in the workspace's `narrow`.
  void backward_experts(const mixture<real>& m) const {
    engine_->for_each_row(rows_, kernels::mix_results_backward<real>{table_of(m), at_.residual,
                                                                     m.results, m.dprobabilities});
    run(m, results_at(m.results), results_at(at_.dchoices), [&](const expert& one) {
      one.pass.fan_out_backward(one.contract, one.hidden, one.in, one.hidden);
      engine_->for_each(one.rows * 4 * shape_.width,
                        kernels::gelu_backward<real>{one.slope, one.hidden});
      one.pass.fan_out_backward(one.expand, one.input, one.hidden, one.out);
    });
    engine_->for_each_row(rows_, kernels::add_choices<real>{table_of(m), at_.dchoices, at_.narrow});
  }

  /// Adds to `narrow`. The loss for balance counts `scale` times, as the tokens' losses do.
  void backward_router(const mixture<real>& m, real* x, float scale) const {
    engine_->for_each_row(
        rows_ / length_ * shape_.experts,
        kernels::balance_loads{table_of(m), length_, scale * shape_.balance, m.dprobabilities});
    engine_->for_each_row(
        rows_, kernels::router_backward<real>{table_of(m), m.dprobabilities, at_.drouter});
    const matrices<real> dscores{at_.drouter, rows_, shape_.experts};
    engine_->multiply(dscores, router_of(m.router.value).t(),
                      matrices<real>{at_.narrow, rows_, shape_.width}, 1, 1);
    engine_->multiply(matrices<real>{x, rows_, shape_.width}.t(), dscores,
                      router_of(m.router.gradient));
  }

 private:
  /// One expert, and the rows that it has got.
  struct expert {
    layers<Engine> pass;
    linear<real> expand, contract;
    std::size_t rows;
    real *in, *out, *input, *hidden, *slope;
  };

  static constexpr std::size_t widths_in_row = 1 + 4 + 4;

  void make_room(mixture<real>& m) const {
    const auto needed = m.routing.rows() * widths_in_row * shape_.width;
    if (needed <= m.of_experts.size()) return;
    engine_->stream().synchronize();
    m.of_experts = {engine_->device(), needed + needed / 4};
  }

  void run(const mixture<real>& m, stint::const_view in, stint::view out, auto compute) const {
    const auto w = shape_.width;
    const auto local = m.contract.bias.count / w;
    dispatch_->run(m.routing, in, out, engine_->stream(), [&](const stint::expert_work& work) {
      if (work.rows == 0) return;
      const auto own = [&](const linear<real>& all) {
        const auto index = static_cast<std::size_t>(work.expert);
        return linear<real>{all.weight.piece(index, local), all.bias.piece(index, local)};
      };
      auto* saved = m.of_experts.data() + work.first_row * widths_in_row * w;
      compute(expert{{*engine_, nullptr, shape_, at_, work.rows, 1},
                     own(m.expand),
                     own(m.contract),
                     work.rows,
                     elements_of<real>(work.in),
                     elements_of<real>(work.out),
                     saved,
                     saved + work.rows * w,
                     saved + work.rows * 5 * w});
    });
  }

  std::span<real> results_at(real* first) const {
    return {first, rows_ * shape_.top_k() * shape_.width};
  }

  template <class T>
  matrices<T> router_of(T* data) const {
    return {data, shape_.width, shape_.experts};
  }

  kernels::routing_table table_of(const mixture<real>& m) const {
    return {m.probabilities, m.choices, shape_.experts, shape_.top_k(), shape_.width};
  }

  Engine* engine_;
  dispatch* dispatch_;
  architecture shape_;
  workspace<real> at_;
  std::size_t rows_;
  std::size_t length_;
};

}  // namespace gpt
