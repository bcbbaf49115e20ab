#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
#include <torch/utils.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/adapters/detail/libtorch_optimizers.hpp>
#include <stint/adapters/libtorch_tensors.hpp>
#include <stint/core/state.hpp>

namespace stint::detail {

/// Keeps the tensors of a model and of its optimizers in a state, and refuses what would make the
/// state's views of them wrong.
class model_tensors {
 public:
  struct named_tensor {
    std::string name;
    torch::Tensor tensor;
  };

  model_tensors(state& whole, torch::nn::Module& model, torch::Device device)
      : whole_{&whole}, model_{&model}, device_{device} {
    for (const auto& each : model.named_parameters()) {
      // Tied weights go by their first name.
      if (!names_.emplace(each->unsafeGetTensorImpl(), each.key()).second) continue;
      parameters_.push_back({each.key(), each.value()});
      hold(each.key(), each.value());
    }
    for (const auto& each : model.named_buffers()) {
      buffers_.push_back({each.key(), each.value(), each->detach().clone()});
      hold(each.key(), buffers_.back().committed);
    }
    for (auto& each : buffers_) each.had_member = each.has_member();
    for (const auto& each : model.modules(/*include_self=*/false)) modules_.push_back({each});
    members_ = members_of_model();
  }

  void add(const std::string& name, torch::optim::Optimizer& optimizer) {
    for (auto& group : optimizer.param_groups()) {
      for (const auto& parameter : group.params()) {
        const auto found = names_.find(parameter.unsafeGetTensorImpl());
        if (found == names_.end()) {
          throw config_error{"the " + name + " has a tensor that the model lacks"};
        }
        if (!parameter.requires_grad()) continue;
        optimized_.insert(parameter.unsafeGetTensorImpl());
        const auto prefix = name + "." + found->second + ".";
        const optimizer_memory memory{optimizer, group.options(), parameter};
        for (const auto& [part, tensor] : memory.tensors) hold(prefix + part, tensor);
        if (memory.step != nullptr) whole_->add_small(prefix + "step", *memory.step);
      }
    }
    optimizers_.push_back({name, &optimizer, members_of(optimizer)});
  }

  const std::vector<named_tensor>& parameters() const { return parameters_; }

  bool is_optimized(const torch::Tensor& parameter) const {
    return optimized_.contains(parameter.unsafeGetTensorImpl());
  }

  template <class Communicator, class Stream>
  void broadcast_buffers(Communicator& group, Stream& stream) const {
    for (const auto& each : buffers_) group.broadcast(libtorch::view_of(each.live), 0, stream);
  }

  /// Copies the buffers to the state.
  void note_buffers() {
    const torch::NoGradGuard plain_arithmetic;
    for (auto& each : buffers_) each.committed.copy_(each.live);
  }

  void recall_buffers() {
    const torch::NoGradGuard plain_arithmetic;
    for (auto& each : buffers_) each.live.copy_(each.committed);
  }

  /// Remembers which modules are training, since a fault can strike during an evaluation.
  void note_modes() {
    is_training_ = model_->is_training();
    for (auto& each : modules_) each.is_training = each.part->is_training();
  }

  /// `train` passes its value down, so parents come first.
  void recall_modes() {
    if (model_->is_training() != is_training_) model_->train(is_training_);
    for (const auto& [part, is_training] : modules_) {
      if (part->is_training() != is_training) part->train(is_training);
    }
  }

  /// Accepts the writes so far.
  void note_versions() {
    for (auto& each : held_) each.version = each.tensor._version();
  }

  void require_unwritten() const {
    for (const auto& each : held_) {
      if (each.tensor._version() == each.version) continue;
      throw config_error{"'" + each.name +
                         "' has changed outside commit; step the optimizer inside the update, and "
                         "set initial values before job.run"};
    }
  }

  void require_in_place() const {
    for (const auto& [name, tensor, storage, address, is_trained, version] : held_) {
      if (tensor.data_ptr() != address) refuse("'" + name + "' has moved");
      if (tensor.requires_grad() == is_trained) continue;
      refuse("'" + name + "' has been " + (is_trained ? "frozen" : "thawed"));
    }
    for (const auto& each : buffers_) {
      const auto& [name, live, committed, had_member] = each;
      if (had_member && !each.has_member()) {
        throw config_error{"the member that held the buffer '" + name +
                           "' has been assigned another tensor, which a restore would lose; "
                           "change the buffer in place, as with copy_"};
      }
      if (live.sizes() == committed.sizes() && live.options().type_equal(committed.options()))
        continue;
      refuse("'" + name + "' has got another shape, dtype or device");
    }
  }

  void require_same_members() const {
    if (members_of_model() != members_) refuse(changed_member());
    for (const auto& [name, optimizer, members] : optimizers_) {
      if (members_of(*optimizer) == members) continue;
      refuse("the " + name + " has been loaded, reset, or given other parameters or moments");
    }
  }

 private:
  using identities = std::vector<const void*>;

  struct held_tensor {
    std::string name;
    torch::Tensor tensor;
    c10::Storage storage;  ///< A snapshot may still be reading it when the tensor moves.
    const void* address;
    bool is_trained;
    std::int64_t version = 0;
  };

  /// Forward changes such a tensor outside a commit, so the state holds a copy.
  struct model_buffer {
    std::string name;
    torch::Tensor live;
    torch::Tensor committed;
    bool had_member = false;

    /// Whether anything but the module's list of buffers and `live` refers to the tensor.
    bool has_member() const { return live.use_count() > 2; }
  };

  struct module_mode {
    std::shared_ptr<torch::nn::Module> part;
    bool is_training = true;
  };

  struct held_optimizer {
    std::string name;
    torch::optim::Optimizer* optimizer;
    identities members;
  };

  [[noreturn]] static void refuse(const std::string& change) {
    throw config_error{change + " since the replica was made; do that first"};
  }

  void hold(const std::string& name, const torch::Tensor& tensor) {
    if (tensor.device() != device_) {
      throw config_error{"'" + name + "' is on " + tensor.device().str() + ", but the job is on " +
                         device_.str()};
    }
    libtorch::add(*whole_, name, tensor);
    held_.push_back({name, tensor, tensor.storage(), tensor.data_ptr(), tensor.requires_grad()});
  }

  identities members_of_model() const {
    identities found;
    for (const auto& each : model_->parameters()) found.push_back(each.unsafeGetTensorImpl());
    for (const auto& each : model_->buffers()) found.push_back(each.unsafeGetTensorImpl());
    return found;
  }

  static identities members_of(torch::optim::Optimizer& optimizer) {
    identities found;
    for (auto& group : optimizer.param_groups()) {
      found.push_back(nullptr);
      for (const auto& parameter : group.params()) {
        found.push_back(parameter.unsafeGetTensorImpl());
        if (!parameter.requires_grad()) continue;
        const optimizer_memory memory{optimizer, group.options(), parameter};
        found.push_back(memory.step);
        for (const auto& each : memory.tensors) found.push_back(each.second.unsafeGetTensorImpl());
      }
    }
    return found;
  }

  std::string changed_member() const {
    for (const auto& all : {model_->named_parameters(), model_->named_buffers()}) {
      for (const auto& each : all) {
        if (std::ranges::count(members_, each->unsafeGetTensorImpl()) > 0) continue;
        return "'" + each.key() + "' has been added or replaced";
      }
    }
    return "a part of the model has been removed";
  }

  state* whole_;
  torch::nn::Module* model_;
  torch::Device device_;
  std::map<const void*, std::string> names_;
  std::set<const void*> optimized_;
  std::vector<named_tensor> parameters_;
  std::vector<model_buffer> buffers_;
  std::vector<held_tensor> held_;
  bool is_training_ = true;
  std::vector<module_mode> modules_;
  identities members_;
  std::vector<held_optimizer> optimizers_;
};

}  // namespace stint::detail
