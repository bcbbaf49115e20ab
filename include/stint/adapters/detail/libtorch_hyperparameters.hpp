#pragma once

#include <torch/optim.h>

#include <array>
#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include <stint/adapters/detail/libtorch_optimizers.hpp>
#include <stint/core/detail/hash.hpp>
#include <stint/core/state.hpp>

namespace stint::detail {

/// Keeps learning rates, the optimizers' other coefficients and the schedulers' counters in a
/// state, and refuses the changes to them that a restore would lose.
class hyperparameters {
 public:
  void add(state& target, const std::string& name, torch::optim::Optimizer& optimizer) {
    for (std::size_t index = 0; index < optimizer.param_groups().size(); ++index) {
      auto& added = groups_.emplace_back(group{&optimizer, index});
      target.add_small(c10::str(name, ".lr.", index), added.rate);
      target.add_small(c10::str("stint.", name, ".coefficients.", index), added.changed);
    }
  }

  void add(state& target, const std::string& name, torch::optim::LRScheduler& scheduler) {
    counters_.push_back(&scheduler_access::counter_of(scheduler));
    target.add_small(name + ".step", *counters_.back());
  }

  /// Remembers the coefficients that the program has set before the first restore.
  void capture_initial_values() {
    for (auto& each : groups_) {
      for (const auto* value : each.coefficients()) each.initial.push_back(*value);
    }
    capture();
  }

  /// Copies from the optimizers to the state.
  void capture() {
    for (auto& each : groups_) {
      each.rate = each.options().get_lr();
      for (std::size_t i = 0; const auto* value : each.coefficients()) {
        each.changed.at(i) = *value == each.initial[i] ? unchanged : *value;
        ++i;
      }
      // A scheduler sets the rates of all groups, so the first group sees each of its steps once.
      if (each.index > 0) continue;
      visit_options(each.options(), [](auto& known) { set_lr_calls::instrument(known); });
    }
    set_lr_calls::by_program = set_lr_calls::by_schedulers = 0;
    captured_digest_ = digest();
    captured_steps_ = scheduler_steps();
  }

  /// Copies from the state to the optimizers.
  void restore() {
    for (auto& each : groups_) {
      each.options().set_lr(each.rate);
      for (std::size_t i = 0; auto* value : each.coefficients()) {
        *value = each.changed[i] == unchanged ? each.initial[i] : each.changed[i];
        ++i;
      }
    }
    set_lr_calls::by_program = 0;
    captured_digest_ = digest();
  }

  /// A hash of the values that the next update would use.
  std::uint64_t digest() const {
    std::vector<double> all;
    for (const auto& each : groups_) {
      all.push_back(each.options().get_lr());
      for (const auto* value : each.coefficients()) all.push_back(*value);
    }
    return hash_of(std::as_bytes(std::span{all}));
  }

  /// Refuses, at a step's first sum, a change since the last commit that a restore would lose. Only
  /// a loop that also sets the values in the first step after a restore would make it again.
  void require_none_lost(bool follows_restore) {
    require_no_scheduler_step();
    const bool has_changed = digest() != captured_digest_;
    if (follows_restore) is_set_each_step_ |= has_changed || set_lr_calls::by_program > 0;
    if (!has_changed || is_set_each_step_) return;
    throw config_error{
        "a learning rate or another of the optimizer's options has changed after commit, where a "
        "restore would lose that; change it inside the update, or call set_lr at the start of "
        "every step"};
  }

  /// Refuses a scheduler that has been stepped since the last update.
  static void require_no_scheduler_step() {
    if (set_lr_calls::by_schedulers == 0) return;
    throw config_error{
        "a learning rate scheduler has been stepped outside commit, where a restore would lose "
        "that; give it to the replica's constructor, and step it inside the update"};
  }

  /// Whether the update has stepped a scheduler that was never added. Ask before `capture`.
  bool has_unknown_scheduler() const {
    return set_lr_calls::by_schedulers > scheduler_steps() - captured_steps_;
  }

 private:
  /// Stored for a coefficient that the loop leaves alone, so that a resume takes the program's.
  static constexpr double unchanged = -1;

  /// Reaches a scheduler's step counter, which is protected.
  struct scheduler_access : torch::optim::LRScheduler {
    static unsigned& counter_of(LRScheduler& scheduler) {
      return scheduler.*&scheduler_access::step_count_;
    }
  };

  struct group {
    torch::optim::Optimizer* optimizer;
    std::size_t index;
    double rate = 0;
    std::vector<double> initial{};
    std::array<double, 4> changed{unchanged, unchanged, unchanged, unchanged};

    torch::optim::OptimizerOptions& options() const {
      return optimizer->param_groups().at(index).options();
    }

    std::vector<double*> coefficients() const {
      std::vector<double*> found;
      visit_options(options(), [&](auto& known) {
        found.push_back(&known.weight_decay());
        if constexpr (requires { known.eps(); }) found.push_back(&known.eps());
        if constexpr (requires { known.momentum(); }) found.push_back(&known.momentum());
        if constexpr (requires { known.alpha(); }) found.push_back(&known.alpha());
        if constexpr (requires { known.lr_decay(); }) found.push_back(&known.lr_decay());
        if constexpr (requires { known.betas(); }) {
          found.push_back(&std::get<0>(known.betas()));
          found.push_back(&std::get<1>(known.betas()));
        }
      });
      return found;
    }
  };

  std::int64_t scheduler_steps() const {
    std::int64_t steps = 0;
    for (const auto* each : counters_) steps += *each;
    return steps;
  }

  std::deque<group> groups_;  ///< The state points into it.
  std::vector<unsigned*> counters_;
  std::uint64_t captured_digest_ = 0;
  std::int64_t captured_steps_ = 0;
  bool is_set_each_step_ = false;
};

}  // namespace stint::detail
