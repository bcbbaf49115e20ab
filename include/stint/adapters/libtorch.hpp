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
#include <stint/adapters/detail/libtorch_loss.hpp>
#include <stint/adapters/detail/libtorch_model.hpp>
#include <stint/adapters/detail/libtorch_unoptimized.hpp>
#include <stint/adapters/libtorch_tensors.hpp>
#include <stint/comm/host.hpp>
#include <stint/job/job.hpp>
#include <stint/launch/guarded_main.hpp>

// For LibTorch, which the program links itself, beside stint::compiled. For GPUs,
// include <stint/adapters/libtorch_cuda.hpp>.
namespace stint {
namespace detail {

template <device Device>
struct in_libtorch;

template <>
struct in_libtorch<cpu> {
  static torch::Device device(const cpu& /*where*/) { return torch::kCPU; }
  static cpu::stream current_stream(const cpu& where) { return cpu::stream{where}; }
  static bool is_current(const cpu& /*where*/, const cpu::stream& /*stream*/) { return true; }
};

}  // namespace detail

namespace libtorch {

/// Where a job's tensors belong.
template <device Device>
torch::Device device_of(const Device& where) {
  return detail::in_libtorch<Device>::device(where);
}

/// One data-parallel copy of a model and its optimizers: Adam, AdamW, SGD, RMSprop or Adagrad.
///
/// Its state has the parameters, buffers, moments, step counts, learning rates and other
/// coefficients, and LibTorch's default generators. Its calls throw `config_error` if the loop has
/// done something that a restore would not bring back. All that it is given must outlive it.
template <communicator Communicator>
class replica {
  using device_type = typename Communicator::device_type;
  using framework = detail::in_libtorch<device_type>;

 public:
  /// `more` are further optimizers, `LRScheduler`s and `at::Generator`s, in the same order in every
  /// launch.
  template <class... More>
  replica(const job<Communicator>& owner, torch::nn::Module& model,
          torch::optim::Optimizer& optimizer, More&... more)
      : device_{owner.device()}, model_{state_, model, device_of(device_)} {
    generators_.emplace_back(state_, "stint.generator", default_generators());
    hold(optimizer);
    (hold(more), ...);
    for (const auto& [name, parameter] : model_.parameters()) {
      if (!parameter.requires_grad()) continue;
      gradients_.add(state_, name, parameter, model_.is_optimized(parameter));
      if (!model_.is_optimized(parameter)) unoptimized_.add("'" + name + "'", parameter);
    }
    gradients_.allocate();
  }

  replica(const replica&) = delete;
  replica& operator=(const replica&) = delete;
  ~replica() = default;

  /// For what else must not be lost, such as a sampler.
  stint::state& state() { return state_; }

  /// The first thing to do in a generation.
  restored_from restore(generation<Communicator>& gen) {
    if (!std::exchange(has_begun_, true)) note_starting_values();
    require_intact();
    model_.require_same_members();
    stream_.synchronize();
    const auto source = gen.restore(state_);
    forget_step(gen);
    model_.recall_modes();
    hyperparameters_.recall();
    for (auto& each : generators_) each.recall(gen.step(), gen.mesh().rank());
    restored_step_ = gen.step();
    return source;
  }

  /// After a step's last backward, or after each. Sums the gradients and `loss` over the ranks, and
  /// gives the sum of the losses.
  double sum_gradients(generation<Communicator>& gen, const torch::Tensor& loss) {
    require_intact();
    if (!gradients_.has_summed_in_this_step()) {
      model_.require_same_members();
      hyperparameters_.require_none_lost(gen.step() == restored_step_);
      model_.note_modes();
      if (gen.mesh().size() > 1 && gen.step() == restored_step_) require_share_of_loss(gen, loss);
    }
    if (!std::exchange(has_seen_loss_, true)) unoptimized_.add_sources_of(loss, state_);
    return gradients_.sum(loss, gen.world(), stream_);
  }

  /// As `generation::commit`. `update` steps the optimizers and the schedulers. Buffers become
  /// those of rank 0 before it is called.
  bool commit(generation<Communicator>& gen, const std::function<void()>& update,
              const step_report& report = {}) {
    require_intact();
    detail::hyperparameters::require_no_scheduler_step();
    if (!report.skip) gradients_.require_summed();
    hyperparameters_.note();
    align_ranks(gen);
    std::optional<std::string> refusal;
    if (!gen.commit(stream_, [&] { refusal = apply(update); }, report)) {
      forget_step(gen);
      return false;
    }
    if (refusal) throw config_error{*refusal};
    return true;
  }

 private:
  std::vector<at::Generator> default_generators() const {
    std::vector all{at::detail::getDefaultCPUGenerator()};
    const auto device = device_of(device_);
    if (!device.is_cpu()) all.push_back(at::globalContext().defaultGenerator(device));
    return all;
  }

  /// As "optimizer", "optimizer2" and so on.
  std::string next_name(const std::string& kind) {
    const int number = ++counts_[kind];
    return number == 1 ? kind : kind + std::to_string(number);
  }

  void hold(torch::optim::Optimizer& optimizer) {
    const auto name = next_name("optimizer");
    model_.add(name, optimizer);
    hyperparameters_.add(state_, name, optimizer);
  }

  void hold(torch::optim::LRScheduler& scheduler) {
    hyperparameters_.add(state_, next_name("scheduler"), scheduler);
  }

  void hold(const at::Generator& generator) {
    generators_.emplace_back(state_, next_name("generator"), std::vector{generator});
  }

  void note_starting_values() {
    model_.require_in_place();
    model_.note_buffers();
    model_.note_modes();
    model_.note_versions();
    hyperparameters_.note_starting_values();
    for (auto& each : generators_) each.note_starting_values();
  }

  void require_intact() const {
    model_.require_in_place();
    model_.require_unwritten();
    if (framework::is_current(device_, stream_)) return;
    throw config_error{"another CUDA stream is current than when the replica was made"};
  }

  /// Refuses two ways in which the ranks' losses add up to a multiple of the plain loop's.
  void require_share_of_loss(generation<Communicator>& gen, const torch::Tensor& loss) {
    if (detail::has_unscaled_mean(loss.grad_fn().get())) {
      throw config_error{
          "the loss is a mean over this rank's share, and sum_gradients adds up the ranks' losses; "
          "sum it over the share, and divide it by the global batch"};
    }
    if (gen.step() > 0) return;
    const auto digest = loss.grad_fn() ? gradients_.digest() : std::nullopt;
    if (!is_same_on_all_ranks(gen, digest.value_or(0)) || !digest) return;
    throw config_error{
        "all ranks have computed the same gradients; give each rank its own share of the batch, "
        "by gen.mesh().rank()"};
  }

  /// Gives all ranks the same buffers and generators, and compares their hyperparameters.
  void align_ranks(generation<Communicator>& gen) {
    model_.broadcast_buffers(gen.world(), stream_);
    std::vector<detail::random_sequence::summary> summaries;
    summaries.reserve(generators_.size());
    for (auto& each : generators_) summaries.push_back(each.summarise(gen.mesh().rank()));
    if (!is_same_on_all_ranks(gen, hyperparameters_.digest(),
                              std::as_writable_bytes(std::span{summaries}))) {
      throw config_error{
          "the ranks' learning rates or other optimizer options differ; compute them from "
          "gen.step() or from values in the replica's state"};
    }
    for (std::size_t i = 0; i < generators_.size(); ++i) {
      generators_[i].follow(summaries[i], gen.step(), gen.mesh());
    }
  }

  /// The same collective also sums `words` over the ranks, as 64-bit integers.
  bool is_same_on_all_ranks(generation<Communicator>& gen, std::uint64_t digest,
                            std::span<std::byte> words = {}) {
    std::vector<std::uint64_t> all(1 + words.size() / sizeof digest, digest);
    const auto rest = std::as_writable_bytes(std::span{all}.subspan(1));
    std::ranges::copy(words, rest.begin());
    const auto on_host = torch::from_blob(all.data(), {std::ssize(all)}, torch::kLong);
    words_ = on_host.to(device_of(device_), torch::kLong, /*non_blocking=*/false, /*copy=*/true);
    gen.world().all_reduce(view{words_.data_ptr(), all.size(), dtype::u64}, stream_);
    gen.world().wait();
    on_host.copy_(words_);
    std::ranges::copy(rest, words.begin());
    return all[0] == digest * static_cast<unsigned>(gen.mesh().size());
  }

  /// Runs the update. What leaves the state wrong is thrown, so that the step is never saved. What
  /// would only go wrong after a restore is returned.
  std::optional<std::string> apply(const std::function<void()>& update) {
    const detail::scope_exit accept_writes{[&] { model_.note_versions(); }};
    unoptimized_.note();
    update();
    model_.require_in_place();
    model_.require_same_members();
    gradients_.require_summed();
    const bool has_unknown_scheduler = hyperparameters_.has_unknown_scheduler();
    model_.note_buffers();
    gradients_.note();
    hyperparameters_.note();
    for (auto& each : generators_) each.note_update();
    if (const auto changed = unoptimized_.find_changed()) {
      return "the update has changed " + *changed +
             ", which none of the replica's optimizers has; register all that is trained with the "
             "model, and give all optimizers to the replica's constructor";
    }
    if (!has_unknown_scheduler) return std::nullopt;
    return "a scheduler that the replica lacks has set the learning rate, and would start again "
           "after a restore; give each LRScheduler to the replica's constructor, and replace "
           "ReduceLROnPlateauScheduler with set_lr and small values in the replica's state";
  }

  void forget_step(const generation<Communicator>& gen) {
    model_.recall_buffers();
    gradients_.recall(gen.mesh().rank());
  }

  device_type device_;
  stint::state state_;
  detail::model_tensors model_;
  detail::hyperparameters hyperparameters_;
  std::deque<detail::random_sequence> generators_;
  detail::gradient_sums gradients_{device_of(device_)};
  detail::unoptimized_tensors unoptimized_;
  std::map<std::string, int> counts_;
  torch::Tensor words_;  ///< A collective that fails may still be using it.
  bool has_begun_ = false;
  bool has_seen_loss_ = false;
  std::int64_t restored_step_ = 0;
  stream_of<Communicator> stream_ = framework::current_stream(device_);
};

}  // namespace libtorch
}  // namespace stint
