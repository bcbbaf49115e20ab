#pragma once

#include <torch/optim.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>

namespace stint::detail {

/// Calls `action` with a parameter group's options as their own type.
template <class Action>
void visit_options(torch::optim::OptimizerOptions& options, Action action) {
  namespace optim = torch::optim;
  if (auto* adam = dynamic_cast<optim::AdamOptions*>(&options)) return action(*adam);
  if (auto* adamw = dynamic_cast<optim::AdamWOptions*>(&options)) return action(*adamw);
  if (auto* sgd = dynamic_cast<optim::SGDOptions*>(&options)) return action(*sgd);
  if (auto* rmsprop = dynamic_cast<optim::RMSpropOptions*>(&options)) return action(*rmsprop);
  if (auto* adagrad = dynamic_cast<optim::AdagradOptions*>(&options)) return action(*adagrad);
  throw config_error{
      "a replica knows Adam, AdamW, SGD, RMSprop and Adagrad; for another optimizer, put its "
      "tensors in a state with libtorch::add"};
}

/// What an optimizer remembers of one parameter. LibTorch makes that at its first step, which is
/// too late for a restore, so what is missing is made here, as zeros.
class optimizer_memory {
 public:
  std::vector<std::pair<const char*, torch::Tensor>> tensors;
  std::int64_t* step = nullptr;

  optimizer_memory(torch::optim::Optimizer& optimizer, torch::optim::OptimizerOptions& options,
                   torch::Tensor parameter)
      : optimizer_{&optimizer}, parameter_{std::move(parameter)} {
    visit_options(options, [this](const auto& known) { this->take_all(known); });
  }

 private:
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

  void take_all(const torch::optim::AdamOptions& options) {
    take_adam<torch::optim::AdamParamState>(options.amsgrad());
  }

  void take_all(const torch::optim::AdamWOptions& options) {
    take_adam<torch::optim::AdamWParamState>(options.amsgrad());
  }

  void take_all(const torch::optim::AdagradOptions& /*options*/) {
    take("sum", counting<torch::optim::AdagradParamState>().sum());
  }

  void take_all(const torch::optim::SGDOptions& options) {
    if (options.momentum() == 0) return;
    // Its first step is not dampened, which no starting value can express.
    if (options.dampening() != 0) throw config_error{"a replica cannot hold SGD with dampening"};
    take("momentum_buffer", entry<torch::optim::SGDParamState>().momentum_buffer());
  }

  void take_all(const torch::optim::RMSpropOptions& options) {
    auto& state = counting<torch::optim::RMSpropParamState>();
    take("square_avg", state.square_avg());
    if (options.momentum() > 0) take("momentum_buffer", state.momentum_buffer());
    if (options.centered()) take("grad_avg", state.grad_avg());
  }

  torch::optim::Optimizer* optimizer_;
  torch::Tensor parameter_;
};

}  // namespace stint::detail
