#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <stint/parallel/expert_dispatch.hpp>
#include <stint/parallel/parameters.hpp>

#include "common/mirrored.hpp"
#include "gpt/model/parts.hpp"
#include "gpt/model/tensor_parallel.hpp"

namespace gpt {

template <class Engine>
class layers;
template <class Engine>
class expert_layers;

/// What a model must have room for.
struct capacity {
  std::size_t sequences = 0;  ///< In one micro-batch.
  std::size_t slots = 1;      ///< The micro-batches that are between forward and backward at once.
  std::size_t blocks = 0;     ///< That one of them passes here.
  bool has_head = true;

  bool operator==(const capacity&) const = default;
};

/// GPT-2's arithmetic and activations, on whichever engine. It is given the weights of one part at
/// a time. Its work is queued on the engine's stream. Each engine's source file compiles it, from
/// model.ipp.
template <class Engine>
class model {
  using real = typename Engine::real;
  using communicator = typename Engine::communicator;

 public:
  model(Engine& engine, const architecture& shape, tensor_split split = {});
  ~model();

  auto& stream() const { return engine_->stream(); }
  decltype(auto) device() const { return engine_->device(); }
  const architecture& shape() const { return shape_; }

  /// Gives it the ranks that hold the other parts of its blocks and its experts, or null. They then
  /// make the same passes.
  void join(communicator* tensor_group, stint::expert_dispatch<communicator>* experts);

  /// Waits for the stream, and makes room for all of a step but the experts' activations.
  void reserve(const capacity& wanted);

  /// Begins a micro-batch, whose activations go into the slot `index`. Its backward pass will find
  /// the gradient of `scale` times its summed loss. `residual` is the last stage's output, or
  /// empty.
  void begin_forward(std::size_t index, const batch& text, float scale, stint::const_view residual);
  void forward(part which, const stint::gathered_unit& unit);

  /// Returns to a micro-batch. `gradient` is that of this stage's output, or empty.
  void begin_backward(std::size_t index, stint::const_view gradient);
  void backward(part which, const stint::gathered_unit& unit);

  /// The same, but it adds the unit's gradient to `result`, and leaves the unit's own alone.
  void backward_into_result(part which, stint::gathered_unit unit);

  /// Copies the residual stream, or its gradient, for the next stage.
  void end_pass(stint::view out);

  /// After the head: adds the summed loss to `total`, on the device.
  void add_loss_to(double* total);

  /// After the head: copies the logits of the inputs from `first` on to `result`.
  void copy_logits_to_result(std::size_t first);

  /// An array for what the host is to read. This sets it to that many zeros.
  void clear_result(std::size_t count);
  auto& result() { return *result_; }

 private:
  struct slot;

  layers<Engine> dense() const;
  expert_layers<Engine> sparse() const;
  std::size_t residual_bytes() const;
  void forward_head();
  void backward_head();
  void backward_embedding();
  void clear(std::span<float> values);
  void fill(slot& empty);

  template <class T>
  void give(T*& rows, std::size_t columns);

  Engine* engine_;
  architecture shape_;
  tensor_split split_;
  communicator* tensor_group_ = nullptr;
  stint::expert_dispatch<communicator>* experts_ = nullptr;

  capacity capacity_;
  std::vector<std::shared_ptr<std::byte>> memory_;
  workspace<real> at_;
  std::vector<slot> slots_;
  slot* now_ = nullptr;
  std::optional<mirrored<typename Engine::device_type, float>> result_;
  stint::buffer<float> term_of_result_{nullptr, 0};
};

}  // namespace gpt
