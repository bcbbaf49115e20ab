#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/adapters/detail/libtorch_optimizers.hpp>
#include <stint/adapters/libtorch_tensors.hpp>
#include <stint/core/state.hpp>

namespace stint::detail {

/// Adds the tensors of a model and of its optimizers to a state. The state refers to them by
/// address, so this class also refuses a loop that moves, adds or replaces one.
class model_tensors {
 public:
  model_tensors(state& target, torch::nn::Module& model, torch::Device device)
      : state_{&target}, model_{&model}, device_{device} {
    for (const auto& each : model.named_parameters()) {
      // Tied weights go by their first name.
      if (!names_.emplace(each->unsafeGetTensorImpl(), each.key()).second) continue;
      parameters_.push_back(each.pair());
      track(each.key(), each.value());
    }
    for (const auto& each : model.named_buffers()) {
      buffers_.push_back({each.key(), each.value(), each->detach().clone()});
      track(each.key(), buffers_.back().committed);
    }
    for (auto& each : buffers_) each.had_member = each.has_member();
    for (const auto& each : model.modules(/*include_self=*/false)) modes_.emplace_back(each, true);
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
        const parameter_state known{optimizer, group.options(), parameter};
        for (const auto& [part, tensor] : known.moments) track(prefix + part, tensor);
        if (known.step != nullptr) state_->add_small(prefix + "step", *known.step);
      }
    }
    optimizers_.emplace_back(name, &optimizer, members_of(optimizer));
  }

  const auto& parameters() const { return parameters_; }

  bool is_optimized(const torch::Tensor& parameter) const {
    return optimized_.contains(parameter.unsafeGetTensorImpl());
  }

  /// The addresses of all tensors that a restore brings back.
  std::set<const void*> addresses() const {
    std::set<const void*> all;
    for (const auto& each : state_access::of(*state_).blocks) all.insert(each.data);
    for (const auto& each : buffers_) all.insert(each.live.data_ptr());
    return all;
  }

  template <class Communicator, class Stream>
  void broadcast_buffers(Communicator& group, Stream& stream) const {
    for (const auto& each : buffers_) group.broadcast(libtorch::view_of(each.live), 0, stream);
  }

  /// Copies the buffers to the state.
  void capture_buffers() {
    for (auto& each : buffers_) each.committed.copy_(each.live.detach());
  }

  void restore_buffers() {
    for (auto& each : buffers_) each.live.detach().copy_(each.committed);
  }

  /// Remembers which modules are training, since a fault can strike during an evaluation.
  void capture_modes() {
    is_training_ = model_->is_training();
    for (auto& [part, is_training] : modes_) is_training = part->is_training();
  }

  /// Sets the remembered modes. Parents come first, since `train` passes its value down.
  void restore_modes() {
    if (model_->is_training() != is_training_) model_->train(is_training_);
    for (const auto& [part, is_training] : modes_) {
      if (part->is_training() != is_training) part->train(is_training);
    }
  }

  /// Remembers the tensors' version counters, so that `require_unwritten` sees only later writes.
  void accept_writes() {
    for (auto& each : tracked_) each.version = each.tensor._version();
  }

  void require_unwritten() const {
    for (const auto& each : tracked_) {
      if (each.tensor._version() == each.version) continue;
      throw config_error{"'" + each.name +
                         "' has changed outside commit; step the optimizer inside the update, and "
                         "set initial values before job.run"};
    }
  }

  /// Refuses a tensor whose memory, shape or `requires_grad` has changed.
  void require_in_place() const {
    for (const auto& [name, tensor, storage, address, is_trained, version] : tracked_) {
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
      if (live.is_same_size(committed) && live.options().type_equal(committed.options())) continue;
      refuse("'" + name + "' has got another shape, dtype or device");
    }
  }

  /// Refuses a tensor that has been added, removed or replaced. This walks the whole model.
  void require_same_members() const {
    if (members_of_model() != members_) refuse(changed_member());
    for (const auto& [name, optimizer, members] : optimizers_) {
      if (members_of(*optimizer) == members) continue;
      refuse("the " + name + " has been loaded, reset, or given other parameters or moments");
    }
  }

 private:
  using identities = std::vector<const void*>;

  struct tracked_tensor {
    std::string name;
    torch::Tensor tensor;
    c10::Storage storage;  ///< A snapshot may still be reading it when the tensor moves.
    const void* address;
    bool is_trained;
    std::int64_t version = 0;
  };

  /// A registered buffer. The forward pass changes it outside a commit, so the state holds a copy.
  struct model_buffer {
    std::string name;
    torch::Tensor live;
    torch::Tensor committed;
    bool had_member = false;

    /// Whether anything but the module's list of buffers and `live` refers to the tensor.
    bool has_member() const { return live.use_count() > 2; }
  };

  [[noreturn]] static void refuse(const std::string& change) {
    throw config_error{change + " since the replica was made; do that first"};
  }

  void track(const std::string& name, const torch::Tensor& tensor) {
    if (tensor.device() != device_) {
      throw config_error{"'" + name + "' is on " + tensor.device().str() + ", but the job is on " +
                         device_.str()};
    }
    libtorch::add(*state_, name, tensor);
    tracked_.push_back({name, tensor, tensor.storage(), tensor.data_ptr(), tensor.requires_grad()});
  }

  identities members_of_model() const {
    identities found;
    std::as_const(*model_).apply([&](const torch::nn::Module& part) {
      for (const auto& each : part.parameters(false)) found.push_back(each.unsafeGetTensorImpl());
      for (const auto& each : part.buffers(false)) found.push_back(each.unsafeGetTensorImpl());
    });
    return found;
  }

  static identities members_of(torch::optim::Optimizer& optimizer) {
    identities found;
    for (auto& group : optimizer.param_groups()) {
      found.push_back(nullptr);
      for (const auto& parameter : group.params()) {
        found.push_back(parameter.unsafeGetTensorImpl());
        if (!parameter.requires_grad()) continue;
        const parameter_state known{optimizer, group.options(), parameter};
        found.push_back(known.step);
        for (const auto& each : known.moments) found.push_back(each.second.unsafeGetTensorImpl());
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

  state* state_;
  torch::nn::Module* model_;
  torch::Device device_;
  std::map<const void*, std::string> names_;
  std::set<const void*> optimized_;
  std::vector<std::pair<std::string, torch::Tensor>> parameters_;
  std::vector<model_buffer> buffers_;
  std::vector<tracked_tensor> tracked_;
  bool is_training_ = true;
  std::vector<std::pair<std::shared_ptr<torch::nn::Module>, bool>> modes_;
  identities members_;
  std::vector<std::tuple<std::string, torch::optim::Optimizer*, identities>> optimizers_;
};

}  // namespace stint::detail
