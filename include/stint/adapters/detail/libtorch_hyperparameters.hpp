#pragma once

#include <torch/optim.h>

#include <array>
#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/adapters/detail/libtorch_optimizers.hpp>
#include <stint/adapters/detail/libtorch_rate_calls.hpp>
#include <stint/core/detail/hash.hpp>
#include <stint/core/state.hpp>

namespace stint::detail {

/// Keeps learning rates, the optimizers' other coefficients and the schedulers' counters in a
/// state, and refuses the changes to them that a restore would lose.
class hyperparameters {
 public:
  void add(state& whole, const std::string& name, torch::optim::Optimizer& optimizer) {
    for (std::size_t index = 0; index < optimizer.param_groups().size(); ++index) {
      auto& added = groups_.emplace_back(group{&optimizer, index});
      whole.add_small(c10::str(name, ".lr.", index), added.rate);
      whole.add_small(c10::str("stint.", name, ".coefficients.", index), added.changed);
    }
  }

  void add(state& whole, const std::string& name, torch::optim::LRScheduler& scheduler) {
    counters_.push_back(&scheduler_access::counter_of(scheduler));
    whole.add_small(name + ".step", *counters_.back());
  }

  /// Before the first restore.
  void note_starting_values() {
    for (auto& each : groups_) each.starting = each.coefficients();
    note();
  }

  /// Copies from the optimizers to the state.
  void note() {
    for (auto& each : groups_) {
      each.rate = each.options().get_lr();
      const auto now = each.coefficients();
      for (std::size_t i = 0; i < now.size(); ++i) {
        each.changed[i] = now[i] == each.starting[i] ? unchanged : now[i];
      }
      // A scheduler sets the rates of all groups, so the first group sees each of its steps once.
      if (each.index == 0) {
        visit_options(each.options(), [](auto& known) { rate_calls::count_on(known); });
      }
    }
    rate_calls::of_thread() = {};
    noted_digest_ = digest();
    noted_steps_ = scheduler_steps();
  }

  /// Copies from the state to the optimizers.
  void recall() {
    for (auto& each : groups_) {
      each.options().set_lr(each.rate);
      for (std::size_t i = 0; auto* place : each.places()) {
        *place = each.changed[i] == unchanged ? each.starting[i] : each.changed[i];
        ++i;
      }
    }
    rate_calls::of_thread().by_program = 0;
    noted_digest_ = digest();
  }

  /// Equal on two ranks if their next updates would use the same values.
  std::uint64_t digest() const {
    std::vector<double> all;
    for (const auto& each : groups_) {
      all.push_back(each.options().get_lr());
      for (const auto* place : each.places()) all.push_back(*place);
    }
    return hash_of(std::as_bytes(std::span{all}));
  }

  /// At a step's first sum. A change since the last commit was made either at the end of that step,
  /// where a restore loses it, or at the start of this one, where it is made again. Only a loop
  /// that sets the values in the first step after a restore is known to do the latter.
  void require_none_lost(bool follows_restore) {
    require_no_scheduler_step();
    const bool has_changed = digest() != noted_digest_;
    if (follows_restore) is_set_each_step_ |= has_changed || rate_calls::of_thread().by_program > 0;
    if (!has_changed || is_set_each_step_) return;
    throw config_error{
        "a learning rate or another of the optimizer's options has changed after commit, where a "
        "restore would lose that; change it inside the update, or call set_lr at the start of "
        "every step"};
  }

  /// Outside an update.
  static void require_no_scheduler_step() {
    if (rate_calls::of_thread().by_schedulers == 0) return;
    throw config_error{
        "a learning rate scheduler has been stepped outside commit, where a restore would lose "
        "that; give it to the replica's constructor, and step it inside the update"};
  }

  /// After an update, before `note`.
  bool has_unknown_scheduler() const {
    return rate_calls::of_thread().by_schedulers > scheduler_steps() - noted_steps_;
  }

 private:
  using coefficient_array = std::array<double, 4>;

  /// Stands for whatever value the program starts with, so that an edit takes effect at a resume.
  static constexpr double unchanged = -1;

  struct scheduler_access : torch::optim::LRScheduler {
    static unsigned& counter_of(LRScheduler& scheduler) {
      return scheduler.*&scheduler_access::step_count_;
    }
  };

  struct group {
    torch::optim::Optimizer* optimizer;
    std::size_t index;
    double rate = 0;
    coefficient_array starting{};
    coefficient_array changed{unchanged, unchanged, unchanged, unchanged};

    torch::optim::OptimizerOptions& options() const {
      return optimizer->param_groups().at(index).options();
    }

    std::vector<double*> places() const {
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

    coefficient_array coefficients() const {
      coefficient_array values{};
      for (std::size_t i = 0; const auto* place : places()) values.at(i++) = *place;
      return values;
    }
  };

  std::int64_t scheduler_steps() const {
    std::int64_t steps = 0;
    for (const auto* each : counters_) steps += *each;
    return steps;
  }

  std::deque<group> groups_;  ///< The state points into it.
  std::vector<unsigned*> counters_;
  std::uint64_t noted_digest_ = 0;
  std::int64_t noted_steps_ = 0;
  bool is_set_each_step_ = false;
};

}  // namespace stint::detail
