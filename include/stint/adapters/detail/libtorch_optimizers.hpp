#pragma once

#include <dlfcn.h>
#include <torch/optim.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string_view>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>

// Reaches what LibTorch's optimizers keep behind their common interface.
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

/// An optimizer's moments and step count for one parameter. LibTorch creates them at its first
/// step, which is too late for a restore, so the constructor creates those that are missing.
class parameter_state {
 public:
  std::vector<std::pair<const char*, torch::Tensor>> moments;
  std::int64_t* step = nullptr;

  parameter_state(torch::optim::Optimizer& optimizer, torch::optim::OptimizerOptions& options,
                  torch::Tensor parameter)
      : optimizer_{&optimizer}, parameter_{std::move(parameter)} {
    visit_options(options, [this](const auto& known) { this->add_moments(known); });
  }

 private:
  template <class State>
  State& entry() {
    auto& slot = optimizer_->state()[parameter_.unsafeGetTensorImpl()];
    if (!slot) slot = std::make_unique<State>();
    auto& found = dynamic_cast<State&>(*slot);
    if constexpr (requires { found.step(); }) step = &found.step();
    return found;
  }

  void add(const char* name, torch::Tensor& moment) {
    if (!moment.defined()) moment = torch::zeros_like(parameter_);
    moments.emplace_back(name, moment);
  }

  /// For Adam and AdamW.
  template <class Options>
  void add_moments(const Options& options) {
    auto& state =
        entry<std::conditional_t<std::is_same_v<Options, torch::optim::AdamOptions>,
                                 torch::optim::AdamParamState, torch::optim::AdamWParamState>>();
    add("exp_avg", state.exp_avg());
    add("exp_avg_sq", state.exp_avg_sq());
    if (options.amsgrad()) add("max_exp_avg_sq", state.max_exp_avg_sq());
  }

  void add_moments(const torch::optim::AdagradOptions& /*options*/) {
    add("sum", entry<torch::optim::AdagradParamState>().sum());
  }

  void add_moments(const torch::optim::SGDOptions& options) {
    if (options.momentum() == 0) return;
    // SGD does not dampen its first step, which no initial value can express.
    if (options.dampening() != 0) throw config_error{"a replica cannot hold SGD with dampening"};
    add("momentum_buffer", entry<torch::optim::SGDParamState>().momentum_buffer());
  }

  void add_moments(const torch::optim::RMSpropOptions& options) {
    auto& state = entry<torch::optim::RMSpropParamState>();
    add("square_avg", state.square_avg());
    if (options.momentum() > 0) add("momentum_buffer", state.momentum_buffer());
    if (options.centered()) add("grad_avg", state.grad_avg());
  }

  torch::optim::Optimizer* optimizer_;
  torch::Tensor parameter_;
};

/// Counts this thread's calls of `set_lr`, by who made them.
///
/// This reveals a scheduler that the replica was not given. An optimizer has no list of its
/// schedulers, so a call of `set_lr` from LibTorch's own code is the only sign of one.
struct set_lr_calls {
  static inline thread_local std::int64_t by_program = 0;
  static inline thread_local std::int64_t by_schedulers = 0;

  /// Starts to count the calls on `options`. The object keeps its address, since the program
  /// may hold a reference to it. Options of the program's own type are left alone.
  template <class Options>
  static void instrument(Options& options) {
    static_assert(sizeof(counted<Options>) == sizeof(Options));
    if (typeid(options) != typeid(Options)) return;
    const Options values = options;
    std::destroy_at(&options);
    new (&options) counted<Options>{values};
  }

 private:
  template <class Options>
  struct counted final : Options {
    explicit counted(const Options& values) : Options{values} {}

    [[gnu::noinline]] void set_lr(double rate) override {
      ++(is_in_torch_optim(__builtin_return_address(0)) ? by_schedulers : by_program);
      Options::set_lr(rate);
    }
  };

  static bool is_in_torch_optim(const void* code) {
    thread_local std::map<const void*, bool> known;  // dladdr reads all of LibTorch's symbols.
    const auto [entry, is_new] = known.try_emplace(code, false);
    if (Dl_info found{}; is_new && ::dladdr(code, &found) != 0 && found.dli_sname != nullptr) {
      entry->second = std::string_view{found.dli_sname}.starts_with("_ZN5torch5optim");
    }
    return entry->second;
  }
};

}  // namespace stint::detail
