#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "common/mirrored.hpp"
#include "gpt/model/parts.hpp"

namespace gpt {

/// GPT-2, or a tensor-parallel rank's part of it, on whichever engine. Its passes are queued on the
/// engine's stream. Each engine's source file compiles it, from model.ipp.
template <class Engine>
class model {
  using real = typename Engine::real;
  using communicator = typename Engine::communicator;

 public:
  model(Engine& engine, const architecture& shape, tensor_split split = {});

  /// Gives a split model the ranks that hold its other parts, which then make the same passes.
  void join(communicator& group) { tensor_group_ = &group; }

  /// Null if the model is not split.
  communicator* tensor_group() const { return tensor_group_; }
  stint::position tensor_rank() const;
  void wait_for_tensor_group() const;

  /// Draws random weights, which depend on the seed alone, and waits for the stream.
  void initialise(std::uint64_t seed);

  auto& stream() const { return engine_->stream(); }
  const architecture& shape() const { return shape_; }
  std::size_t tensor_ranks() const { return split_.ranks; }

  /// In the order in which `backward` finishes their gradients, which is falling offset.
  const std::vector<parameter<real>>& parameters() const { return parameters_; }
  std::span<float> values() const { return values_; }
  std::span<float> gradients() const { return gradients_; }
  std::vector<stint::view> gradient_views() const;  ///< One for each of `parameters`.

  double flops_per_token() const;  ///< Of the whole model, even if it is split.

  /// Waits for the stream, and makes room for batches of that size. Nothing else allocates.
  void reserve(std::size_t sequences);

  /// Converts the values for the matrix products, after anything but the optimizer has set them.
  void refresh_operands();

  /// Adds the summed loss to `total`, on the device. It prepares `backward` to find the gradient of
  /// `scale` times that.
  void forward(const batch& text, double* total, float scale = 0);

  /// Calls `on_gradient` with each index into `parameters` once all that sets it has been queued.
  void backward(const std::function<void(std::size_t)>& on_gradient);

  /// Runs forward, waits for the stream, and gives the logits of the inputs from `first` on.
  std::vector<float> logits(const batch& text, std::size_t first = 0);

  /// Continues `prompt` by `count` random tokens. The vocabulary must be the bytes.
  std::string generate(std::string prompt, std::size_t count, std::uint64_t seed);

 private:
  void find_logits(const batch& text);

  Engine* engine_;
  architecture shape_;
  tensor_split split_;
  communicator* tensor_group_ = nullptr;
  stint::buffer<float> values_;
  stint::buffer<real> operands_;
  stint::buffer<float> gradients_;
  std::vector<parameter<real>> parameters_;

  parameter<real> tokens_;  ///< Also the output projection.
  parameter<real> positions_;
  std::vector<block<real>> blocks_;
  layer_norm<real> final_norm_;

  std::size_t capacity_ = 0;  ///< In tokens.
  std::vector<std::shared_ptr<std::byte>> activations_;
  workspace<real> at_;
  /// The last batch: its inputs, its targets and its rows grouped by input, each at a multiple of
  /// `capacity_`, and then where each token's group begins.
  std::optional<mirrored<typename Engine::device_type, std::int32_t>> text_;
  std::size_t rows_ = 0;  ///< Of the last batch.
  std::size_t length_ = 0;
};

}  // namespace gpt
