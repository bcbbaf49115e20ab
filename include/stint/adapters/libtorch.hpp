#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <stint/adapters/detail/libtorch_optimizers.hpp>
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
};

}  // namespace detail

namespace libtorch {

/// Where a job's tensors belong.
template <device Device>
torch::Device device_of(const Device& where) {
  return detail::in_libtorch<Device>::device(where);
}

/// One data-parallel copy of a model and its optimizer: Adam, AdamW, SGD, RMSprop or Adagrad.
///
/// Parameters, buffers, moments, step counts and learning rates are its state. From its
/// construction on, they must keep their memory, the same ones must be trained, and the GPU's
/// stream must stay current.
template <communicator Communicator>
class replica {
  using device_type = typename Communicator::device_type;

 public:
  replica(const job<Communicator>& owner, torch::nn::Module& model,
          torch::optim::Optimizer& optimizer)
      : device_{device_of(owner.device())},
        optimizer_{&optimizer},
        rates_(optimizer.param_groups().size()),
        stream_{detail::in_libtorch<device_type>::current_stream(owner.device())} {
    std::map<const void*, std::string> names;
    for (const auto& each : model.named_parameters()) {
      // Tied weights go by their first name.
      if (!names.emplace(each->unsafeGetTensorImpl(), each.key()).second) continue;
      hold(each.key(), each.value());
      parameters_.push_back(each.value());
      if (each->requires_grad()) gradients_.push_back({each.value()});
    }
    for (const auto& each : model.named_buffers()) {
      buffers_.push_back({each.value(), each->clone()});
      hold(each.key(), buffers_.back().committed);
    }
    for (std::size_t group = 0; group < rates_.size(); ++group) hold_group(group, names);
    lay_out_gradients();
    arrangement_ = arrangement();
  }

  replica(const replica&) = delete;
  replica& operator=(const replica&) = delete;
  ~replica() = default;

  /// For what else must not be lost, such as a sampler.
  stint::state& state() { return state_; }

  /// The first thing to do in a generation.
  restored_from restore(generation<Communicator>& gen) {
    require_same_arrangement();
    if (!std::exchange(has_begun_, true)) note_buffers_and_rates();
    stream_.synchronize();
    const auto source = gen.restore(state_);
    forget_step();
    for (std::size_t group = 0; group < rates_.size(); ++group) {
      optimizer_->param_groups()[group].options().set_lr(rates_[group]);
    }
    return source;
  }

  /// After backward. Sums the gradients and `loss` over the ranks, and gives the sum of the losses.
  /// A missing gradient counts as zero. Buffers become those of rank 0.
  double sum_gradients(generation<Communicator>& gen, const torch::Tensor& loss) {
    require_same_arrangement();
    const torch::NoGradGuard plain_arithmetic;
    for (auto& [parameter, sum] : gradients_) {
      parameter.grad().defined() ? sum.copy_(parameter.grad().to_dense()) : sum.zero_();
      parameter.mutable_grad() = sum;
    }
    loss_.copy_(loss);
    auto& group = gen.world();
    for (const auto& each : buckets_) group.all_reduce(view_of(each), stream_, reduction::sum);
    group.all_reduce(view_of(loss_), stream_, reduction::sum);
    for (const auto& each : buffers_) group.broadcast(view_of(each.live), 0, stream_);
    group.wait();
    return loss_.template item<double>();
  }

  /// As `generation::commit`. `update` steps the optimizer, and may then change learning rates.
  bool commit(generation<Communicator>& gen, const std::function<void()>& update,
              const step_report& report = {}) {
    const auto update_all = [&] {
      update();
      note_buffers_and_rates();
    };
    const bool is_applied = gen.commit(stream_, update_all, report);
    if (!is_applied) forget_step();
    return is_applied;
  }

 private:
  /// Forward changes such a tensor outside a commit, so the state holds a copy.
  struct model_buffer {
    torch::Tensor live;
    torch::Tensor committed;
  };

  struct gradient {
    torch::Tensor parameter;
    torch::Tensor sum{};  ///< A part of a bucket.
  };

  void hold(const std::string& name, const torch::Tensor& tensor) {
    if (tensor.device() != device_) {
      throw config_error{"'" + name + "' is on " + tensor.device().str() + ", but the job is on " +
                         device_.str()};
    }
    add(state_, name, tensor);
  }

  void hold_group(std::size_t index, const std::map<const void*, std::string>& names) {
    auto& group = optimizer_->param_groups()[index];
    state_.add_small("optimizer.lr." + std::to_string(index), rates_[index]);
    for (const auto& parameter : group.params()) {
      const auto found = names.find(parameter.unsafeGetTensorImpl());
      if (found == names.end())
        throw config_error{"the optimizer has a tensor that the model lacks"};
      if (!parameter.requires_grad()) continue;
      const auto prefix = "optimizer." + found->second + ".";
      const auto memory = detail::optimizer_memory::of(*optimizer_, group.options(), parameter);
      for (const auto& [name, tensor] : memory.tensors) hold(prefix + name, tensor);
      if (memory.step != nullptr) state_.add_small(prefix + "step", *memory.step);
    }
  }

  /// One bucket for each dtype.
  void lay_out_gradients() {
    std::map<torch::ScalarType, std::int64_t> counts;
    for (const auto& each : gradients_)
      counts[each.parameter.scalar_type()] += each.parameter.numel();
    for (const auto& [type, count] : counts) {
      auto rest = buckets_.emplace_back(torch::empty({count}, loss_.options().dtype(type)));
      for (auto& [parameter, sum] : gradients_) {
        if (parameter.scalar_type() != type) continue;
        // `zero_grad` refuses what autograd knows to be a view.
        sum = rest.slice(0, 0, parameter.numel()).view(parameter.sizes()).detach();
        rest = rest.slice(0, parameter.numel());
      }
    }
  }

  void note_buffers_and_rates() {
    for (auto& each : buffers_) each.committed.copy_(each.live);
    for (std::size_t group = 0; group < rates_.size(); ++group) {
      rates_[group] = optimizer_->param_groups()[group].options().get_lr();
    }
  }

  /// A loop that clears its gradients after the update has not cleared this step's.
  void forget_step() {
    for (auto& each : buffers_) each.live.copy_(each.committed);
    for (auto& each : parameters_) each.mutable_grad().reset();
  }

  /// Where everything lies, and what is trained.
  std::vector<const void*> arrangement() const {
    std::vector<const void*> places;
    for (const auto& each : parameters_) {
      places.push_back(each.data_ptr());
      places.push_back(each.requires_grad() ? this : nullptr);
    }
    for (const auto& group : optimizer_->param_groups()) {
      for (const auto& each : group.params()) {
        const auto found = optimizer_->state().find(each.unsafeGetTensorImpl());
        places.push_back(found != optimizer_->state().end() ? found->second.get() : nullptr);
      }
    }
    return places;
  }

  void require_same_arrangement() const {
    if (arrangement() == arrangement_) return;
    throw config_error{
        "since the replica was made, a parameter has moved, been frozen or been thawed, or the "
        "optimizer has been loaded or given more parameters; do that first"};
  }

  torch::Device device_;
  torch::optim::Optimizer* optimizer_;
  std::vector<double> rates_;
  std::vector<torch::Tensor> parameters_;
  std::vector<const void*> arrangement_;
  bool has_begun_ = false;
  std::vector<model_buffer> buffers_;
  std::vector<gradient> gradients_;
  std::vector<torch::Tensor> buckets_;
  torch::Tensor loss_ = torch::zeros({}, torch::dtype(torch::kFloat64).device(device_));
  stint::state state_;
  stream_of<Communicator> stream_;
};

}  // namespace libtorch
}  // namespace stint
