#pragma once

#include <torch/optim.h>

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>

namespace stint::detail {

/// What an optimizer remembers of one parameter. LibTorch makes that at its first step, which is
/// too late for a restore, so what is missing is made here, as zeros.
class optimizer_memory {
 public:
  std::vector<std::pair<std::string, torch::Tensor>> tensors;
  std::int64_t* step = nullptr;

  static optimizer_memory of(torch::optim::Optimizer& optimizer,
                             const torch::optim::OptimizerOptions& options,
                             const torch::Tensor& parameter) {
    namespace optim = torch::optim;
    optimizer_memory found{optimizer, parameter};
    if (const auto* adam = dynamic_cast<const optim::AdamOptions*>(&options)) {
      found.take_adam<optim::AdamParamState>(adam->amsgrad());
    } else if (const auto* adamw = dynamic_cast<const optim::AdamWOptions*>(&options)) {
      found.take_adam<optim::AdamWParamState>(adamw->amsgrad());
    } else if (const auto* sgd = dynamic_cast<const optim::SGDOptions*>(&options)) {
      found.take_sgd(*sgd);
    } else if (const auto* rmsprop = dynamic_cast<const optim::RMSpropOptions*>(&options)) {
      found.take_rmsprop(*rmsprop);
    } else if (dynamic_cast<const optim::AdagradOptions*>(&options) != nullptr) {
      found.take("sum", found.counting<optim::AdagradParamState>().sum());
    } else {
      throw config_error{
          "a replica knows Adam, AdamW, SGD, RMSprop and Adagrad; for another optimizer, put its "
          "tensors in a state with libtorch::add"};
    }
    return found;
  }

 private:
  optimizer_memory(torch::optim::Optimizer& optimizer, torch::Tensor parameter)
      : optimizer_{&optimizer}, parameter_{std::move(parameter)} {}

  template <class State>
  State& entry() {
    auto& slot = optimizer_->state()[parameter_.unsafeGetTensorImpl()];
    if (!slot) slot = std::make_unique<State>();
    return dynamic_cast<State&>(*slot);
  }

  template <class State>
  State& counting() {
    step = &entry<State>().step();
    return entry<State>();
  }

  void take(const char* name, torch::Tensor& tensor) {
    if (!tensor.defined()) tensor = torch::zeros_like(parameter_);
    tensors.emplace_back(name, tensor);
  }

  template <class State>
  void take_adam(bool amsgrad) {
    auto& state = counting<State>();
    take("exp_avg", state.exp_avg());
    take("exp_avg_sq", state.exp_avg_sq());
    if (amsgrad) take("max_exp_avg_sq", state.max_exp_avg_sq());
  }

  void take_sgd(const torch::optim::SGDOptions& options) {
    if (options.momentum() == 0) return;
    // Its first step is not dampened, which no starting value can express.
    if (options.dampening() != 0) throw config_error{"a replica cannot hold SGD with dampening"};
    take("momentum_buffer", entry<torch::optim::SGDParamState>().momentum_buffer());
  }

  void take_rmsprop(const torch::optim::RMSpropOptions& options) {
    auto& state = counting<torch::optim::RMSpropParamState>();
    take("square_avg", state.square_avg());
    if (options.momentum() > 0) take("momentum_buffer", state.momentum_buffer());
    if (options.centered()) take("grad_avg", state.grad_avg());
  }

  torch::optim::Optimizer* optimizer_;
  torch::Tensor parameter_;
};

}  // namespace stint::detail
