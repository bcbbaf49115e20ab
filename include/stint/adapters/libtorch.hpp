#pragma once

#include <torch/nn/module.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/adapters/detail/libtorch_generators.hpp>
#include <stint/adapters/detail/libtorch_gradients.hpp>
#include <stint/adapters/detail/libtorch_hyperparameters.hpp>
#include <stint/adapters/detail/libtorch_loop_checks.hpp>
#include <stint/adapters/detail/libtorch_model.hpp>
#include <stint/adapters/detail/libtorch_step_trace.hpp>
#include <stint/adapters/libtorch_tensors.hpp>
#include <stint/comm/host.hpp>
#include <stint/job/job.hpp>
#include <stint/launch/guarded_main.hpp>

// Makes a data-parallel LibTorch loop elastic. The program links LibTorch itself, beside
// stint::compiled. For GPUs, include <stint/adapters/libtorch_cuda.hpp>.
namespace stint {
namespace detail {

/// Maps a job's device to LibTorch's device and current stream.
template <device Device>
struct libtorch_device_traits;

template <>
struct libtorch_device_traits<cpu> {
  static torch::Device device(const cpu& /*where*/) { return torch::kCPU; }
  static cpu::stream current_stream(const cpu& where) { return cpu::stream{where}; }
  static bool is_current(const cpu& /*where*/, const cpu::stream& /*stream*/) { return true; }
};

}  // namespace detail

namespace libtorch {

/// The device on which a job's tensors belong.
template <device Device>
torch::Device device_of(const Device& where) {
  return detail::libtorch_device_traits<Device>::device(where);
}

/// One data-parallel copy of a model and its optimizers: Adam, AdamW, SGD, RMSprop or Adagrad.
///
/// Its state has the parameters, buffers, moments, step counts, learning rates and other
/// coefficients, and LibTorch's default generators. Its calls throw `config_error` if the loop has
/// done something that a restore would not bring back. All that it is given must outlive it.
template <communicator Communicator>
class replica {
  using device_type = typename Communicator::device_type;
  using device_traits = detail::libtorch_device_traits<device_type>;

 public:
  /// `more` are further optimizers, `LRScheduler`s and `at::Generator`s, in the same order in every
  /// launch.
  template <class... More>
  replica(const job<Communicator>& owner, torch::nn::Module& model,
          torch::optim::Optimizer& optimizer, More&... more)
      : device_{owner.device()}, model_{state_, model, device_of(device_)} {
    add_generators("stint.generator", default_generators());
    state_.add_small("stint.loss_has_passed", loss_has_passed_);
    add(optimizer);
    (add(more), ...);
    for (const auto& [name, parameter] : model_.parameters()) {
      if (!parameter.requires_grad()) continue;
      gradients_.add(state_, name, parameter, model_.is_optimized(parameter));
      trace_.add(name, parameter);
      if (!model_.is_optimized(parameter)) unoptimized_.add("'" + name + "'", parameter);
    }
    gradients_.allocate();
  }

  replica(const replica&) = delete;
  replica& operator=(const replica&) = delete;

  /// The replica's state. Add whatever else must survive a fault, such as a sampler.
  stint::state& state() { return state_; }

  /// Turns off the checks of how the loop computes its gradients: for one that clips on each rank,
  /// scales after the sum, repeats data or lets a restore lose a value, on purpose. Call it before
  /// `restore`.
  void disable_loop_checks() { checks_loop_ = false; }

  /// Goes back to the last commit. Call it first in each generation.
  restored_from restore(generation<Communicator>& gen) {
    if (!std::exchange(has_restored_, true)) capture_initial_values();
    require_unchanged();
    model_.require_same_members();
    stream_.synchronize();
    const auto source = gen.restore(state_);
    discard_step(gen);
    model_.restore_modes();
    hyperparameters_.restore();
    for (auto& each : generators_) each.restore(gen.step(), gen.mesh().rank());
    restored_step_ = gen.step();
    if (checks_loop_) trace_.restore(model_.addresses(), gen.mesh().size());
    return source;
  }

  /// Sums the gradients and `loss` over the ranks, and returns the sum of the losses. Call it after
  /// a step's last backward pass, or after each.
  double sum_gradients(generation<Communicator>& gen, const torch::Tensor& loss) {
    require_unchanged();
    if (!gradients_.has_summed_in_this_step()) {
      hyperparameters_.require_none_lost(gen.step() == restored_step_);
      model_.capture_modes();
    }
    const auto scales = trace_.inspect_gradients();
    if (gen.step() == restored_step_) inspect_loss(gen, loss);
    try {
      auto summed_scales = scales;
      const double total = gradients_.sum(loss, summed_scales, gen.world(), stream_);
      trace_.require_same_scales(scales, summed_scales);
      return total;
    } catch (const config_error&) {
      model_.require_same_members();  // A replaced module also leaves a stale gradient.
      throw;
    }
  }

  /// As `generation::commit`. `update` steps the optimizers and the schedulers. Buffers become
  /// those of rank 0 before it is called.
  bool commit(generation<Communicator>& gen, const std::function<void()>& update,
              const step_report& report = {}) {
    require_unchanged();
    detail::hyperparameters::require_no_scheduler_step();
    if (!report.skip) gradients_.require_summed();
    const bool loss_passes = gen.step() == restored_step_ && checks_loop_ && check_loss(gen);
    hyperparameters_.capture();
    synchronize_ranks(gen);
    std::optional<std::string> refusal;
    const auto checked_update = [&] {
      refusal = apply(update);
      loss_has_passed_ |= loss_passes;
    };
    const bool is_applied = gen.commit(stream_, checked_update, report);
    if (refusal) throw config_error{*refusal};
    if (!is_applied) discard_step(gen);
    trace_.begin_step();
    return is_applied;
  }

 private:
  std::vector<at::Generator> default_generators() const {
    std::vector all{at::detail::getDefaultCPUGenerator()};
    const auto device = device_of(device_);
    if (!device.is_cpu()) all.push_back(at::globalContext().defaultGenerator(device));
    return all;
  }

  /// Numbers the parts of one kind: "optimizer", "optimizer2" and so on.
  std::string next_name(const std::string& kind) {
    const int number = ++counts_[kind];
    return number == 1 ? kind : kind + std::to_string(number);
  }

  void add(torch::optim::Optimizer& optimizer) {
    const auto name = next_name("optimizer");
    model_.add(name, optimizer);
    hyperparameters_.add(state_, name, optimizer);
  }

  void add(torch::optim::LRScheduler& scheduler) {
    hyperparameters_.add(state_, next_name("scheduler"), scheduler);
  }

  void add(const at::Generator& generator) { add_generators(next_name("generator"), {generator}); }

  void add_generators(const std::string& name, const std::vector<at::Generator>& all) {
    generators_.emplace_back(state_, name, all);
    for (const auto& each : all) trace_.add(each);
  }

  void capture_initial_values() {
    model_.require_in_place();
    model_.capture_buffers();
    model_.capture_modes();
    model_.accept_writes();
    hyperparameters_.capture_initial_values();
    for (auto& each : generators_) each.capture_initial_values();
  }

  void require_unchanged() const {
    model_.require_in_place();
    model_.require_unwritten();
    if (device_traits::is_current(device_, stream_)) return;
    throw config_error{"another CUDA stream is current than when the replica was made"};
  }

  /// Inspects the first step after a restore. The losses of its backward passes come before `loss`,
  /// which the program may have detached or scaled for its log.
  void inspect_loss(generation<Communicator>& gen, const torch::Tensor& loss) {
    means_ = {.micro_batches = gradients_.backward_passes(), .ranks = gen.mesh().size()};
    for (const auto& each : trace_.losses().empty() ? std::vector{loss} : trace_.losses()) {
      means_.search(each.grad_fn().get());
      if (!has_seen_loss_) unoptimized_.add_leaves_of(each, model_.addresses());
    }
    has_seen_loss_ = true;
    if (!checks_loop_ || gen.mesh().size() == 1) return;
    if (gen.step() > 0 || gradients_.has_summed_in_this_step()) return;
    const auto digest = gradients_.digest();
    if (!is_same_on_all_ranks(gen, digest.value_or(0)) || !digest) return;
    throw config_error{
        "all ranks have computed the same gradients; give each rank its own share of the batch, "
        "by gen.mesh().rank()"};
  }

  /// Refuses a mean that each of several ranks contributes: one rank alone may add a mean, such as
  /// a penalty. Returns whether the loss has passed, after which a coincidence of another number of
  /// ranks does not end the run.
  bool check_loss(generation<Communicator>& gen) {
    const auto means = std::exchange(means_, {});
    if (gen.mesh().size() == 1) return means.micro_batches > 1 && !means.is_likely;
    const bool is_mean = loss_has_passed_ ? means.is_certain : means.is_likely;
    if (!is_same_on_all_ranks(gen, is_mean ? 1 : 0) || !is_mean) return true;
    throw config_error{
        "the loss is a mean over this rank's share or its micro-batches, and sum_gradients adds up "
        "the ranks' losses; sum it over the share, and divide it by the global batch"};
  }

  /// Gives all ranks the same buffers and generators, and compares their hyperparameters.
  void synchronize_ranks(generation<Communicator>& gen) {
    model_.broadcast_buffers(gen.world(), stream_);
    std::vector<detail::generator_state::sync_message> messages;
    messages.reserve(generators_.size());
    for (auto& each : generators_) messages.push_back(each.contribution(gen.mesh().rank()));
    if (!is_same_on_all_ranks(gen, hyperparameters_.digest(),
                              std::as_writable_bytes(std::span{messages}))) {
      throw config_error{
          "the ranks' learning rates or other optimizer options differ; compute them from "
          "gen.step() or from values in the replica's state"};
    }
    for (std::size_t i = 0; i < generators_.size(); ++i) {
      generators_[i].synchronize(messages[i], gen.step(), gen.mesh());
    }
  }

  /// Compares `digest` across the ranks. The same all-reduce sums `words` as 64-bit integers.
  bool is_same_on_all_ranks(generation<Communicator>& gen, std::uint64_t digest,
                            std::span<std::byte> words = {}) {
    std::vector<std::uint64_t> all(1 + words.size() / sizeof digest, digest);
    const auto rest = std::as_writable_bytes(std::span{all}.subspan(1));
    std::ranges::copy(words, rest.begin());
    const auto on_host = torch::from_blob(all.data(), {std::ssize(all)}, torch::kLong);
    exchanged_ =
        on_host.to(device_of(device_), torch::kLong, /*non_blocking=*/false, /*copy=*/true);
    gen.world().all_reduce(view{exchanged_.data_ptr(), all.size(), dtype::u64}, stream_);
    gen.world().wait();
    on_host.copy_(exchanged_);
    std::ranges::copy(rest, words.begin());
    return all[0] == digest * static_cast<unsigned>(gen.mesh().size());
  }

  /// Runs the update. A mistake that leaves the state wrong is thrown, so that the step is never
  /// saved. A mistake that would only matter after a restore is returned as a message.
  std::optional<std::string> apply(const std::function<void()>& update) {
    const detail::scope_exit accept_update{[&] { model_.accept_writes(); }};
    unoptimized_.capture();
    trace_.begin_update();
    update();
    model_.require_in_place();
    model_.require_same_members();
    gradients_.require_summed();
    const bool has_unknown_scheduler = hyperparameters_.has_unknown_scheduler();
    model_.capture_buffers();
    gradients_.capture();
    hyperparameters_.capture();
    for (auto& each : generators_) each.capture_update();
    if (const auto changed = unoptimized_.find_changed()) {
      return "the update has changed " + *changed +
             ", which none of the replica's optimizers has; register all that is trained with the "
             "model, and give all optimizers to the replica's constructor";
    }
    if (!has_unknown_scheduler) return trace_.end_update(state_);
    return "a scheduler that the replica lacks has set the learning rate, and would start again "
           "after a restore; give each LRScheduler to the replica's constructor, and replace "
           "ReduceLROnPlateauScheduler with set_lr and small values in the replica's state";
  }

  void discard_step(const generation<Communicator>& gen) {
    model_.restore_buffers();
    gradients_.restore(gen.mesh().rank());
  }

  device_type device_;
  stint::state state_;
  detail::model_tensors model_;
  detail::hyperparameters hyperparameters_;
  std::deque<detail::generator_state> generators_;
  detail::gradient_buckets gradients_{device_of(device_)};
  detail::unoptimized_tensors unoptimized_;
  detail::step_trace trace_;
  detail::share_means means_{};
  std::map<std::string, int> counts_;
  torch::Tensor exchanged_;  ///< A member, since a failed collective may still use it.
  bool has_restored_ = false;
  bool has_seen_loss_ = false;
  bool checks_loop_ = true;
  bool loss_has_passed_ = false;  ///< In the state.
  std::int64_t restored_step_ = 0;
  stream_of<Communicator> stream_ = device_traits::current_stream(device_);
};

}  // namespace libtorch
}  // namespace stint
