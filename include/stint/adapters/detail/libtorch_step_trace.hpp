#pragma once

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/types.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/adapters/detail/libtorch_dataflow.hpp>
#include <stint/adapters/detail/libtorch_generators.hpp>
#include <stint/core/state.hpp>

namespace stint::detail {

/// Finds what a loop does that a replica is not told of: a change to a gradient before its sum,
/// training on values that a restore would lose, and the losses of its backward passes.
///
/// Tracing slows each operator down, so it covers the first steps after a restore and a sample of
/// the others. It covers all steps of a loop that has touched a gradient before the sum.
class step_trace {
 public:
  step_trace() = default;
  step_trace(const step_trace&) = delete;
  step_trace& operator=(const step_trace&) = delete;

  ~step_trace() {
    for (const auto& each : parameters_) {
      std::erase_if(torch::autograd::impl::hooks(each.tensor),
                    [&](const auto& any) { return any.get() == each.first_hook; });
      torch::autograd::impl::set_post_acc_grad_hooks(each.tensor, nullptr);
    }
  }

  /// `tensor` must have had a `register_hook`, the first of which removes all other hooks.
  void add(const std::string& name, const torch::Tensor& tensor) {
    auto& added = parameters_.emplace_back(parameter{name, tensor});
    auto& hooks = torch::autograd::impl::hooks(tensor);
    added.first_hook = hooks.insert(hooks.begin(), std::make_unique<hook>(*this, added))->get();
    torch::autograd::impl::set_post_acc_grad_hooks(tensor, std::make_unique<hook>(*this, added));
  }

  /// For a generator that the replica restores.
  void add(const at::Generator& generator) { generators_.add_known(generator); }

  /// Until this is called nothing is traced. `restored` is as for `dataflow`.
  void restore(std::set<const void*> restored, int ranks) {
    restored_ = std::move(restored);
    checks_gradients_ = ranks > 1;
    generators_.forget();
    tracer_.reset();
    steps_ = 0;
    begin_step();
  }

  void begin_step() {
    if (!steps_) return;
    const auto step = (*steps_)++;
    const bool is_traced = step < first_steps || step % sampling_period == 0 || traces_all_steps_;
    if (!is_traced) tracer_.reset();
    if (!tracer_) flow_ = is_traced ? dataflow{restored_} : dataflow{};
    losses_.clear();
    loss_origin_ = {};
    forget_gradients();
    if (!is_traced) return;
    for (const auto& each : parameters_) flow_.add_weights(each.tensor);
    if (!tracer_) tracer_.emplace([this](const auto& call) { follow(call); });
  }

  void begin_update() { flow_.mark_stale(); }

  /// The losses of this step's backward passes, if it is traced.
  const std::vector<torch::Tensor>& losses() const { return losses_; }

  /// Refuses a gradient that has been clipped, or changed in another way that does not commute with
  /// the sum. Returns, for each parameter, whether it has a gradient and how that has been scaled.
  std::vector<double> inspect_gradients() {
    std::vector<double> scales;
    traces_all_steps_ |= flow_.has_used_gradient;
    for (const auto& each : parameters_) {
      const auto& gradient = each.tensor.grad();
      const bool is_pending = each.version && gradient.defined();
      if (is_pending && each.version != version_of(gradient)) require_trace();
      const auto from = is_pending ? flow_.of(gradient).gradient : dataflow::gradient_path{};
      if (!from.nonlinear_operator.empty()) {
        refuse(each, "clipped or otherwise changed by `" + from.nonlinear_operator + "`");
      }
      scales.insert(scales.end(), {from.exists ? 1.0 : 0.0, from.factors});
    }
    forget_gradients();
    return scales;
  }

  /// Compares the result of `inspect_gradients` with its sum over the ranks. This finds a clip
  /// whose factor the program has computed outside LibTorch.
  void require_same_scales(std::span<const double> own, std::span<const double> sum) const {
    for (std::size_t i = 0; i < own.size(); i += 2) {
      if (own[i] > 0 && std::abs(own[i + 1] * sum[i] - sum[i + 1]) > 1e-12 * std::abs(sum[i + 1])) {
        refuse(parameters_[i / 2], "scaled by another factor on each rank");
      }
    }
  }

  /// Describes what the step has trained on that a restore would lose, if anything.
  std::optional<std::string> end_update(const state& known) {
    traces_all_steps_ |= generators_.capture(known);
    const auto is_random = [&](const parameter& each) { return flow_.of(each.tensor).is_random; };
    if (loss_origin_.is_random || flow_.has_read_draw ||
        (tracer_ && std::ranges::any_of(parameters_, is_random))) {
      return "the step has trained on numbers from a generator that the replica lacks, which a "
             "restore would not set back; give each at::Generator to the replica's constructor";
    }
    if (!loss_origin_.stale_shape) return std::nullopt;
    return c10::str("the loss depends on a tensor of shape ",
                    c10::IntArrayRef{*loss_origin_.stale_shape},
                    " that was computed from an earlier step's weights, and that a restore would "
                    "lose; register it as a buffer, or add it to the replica's state");
  }

 private:
  static constexpr std::int64_t first_steps = 4;
  static constexpr std::int64_t sampling_period = 61;  ///< A prime, unlike a loop's own periods.

  using version = std::pair<const void*, std::int64_t>;

  struct parameter {
    std::string name;
    torch::Tensor tensor;
    const void* first_hook = nullptr;
    std::optional<step_trace::version> version{};  ///< Of a gradient that awaits its sum.
  };

  /// Runs before the program's own hooks on a parameter, and after backward has added to its
  /// gradient.
  struct hook : torch::autograd::FunctionPreHook, torch::autograd::PostAccumulateGradHook {
    step_trace* trace;
    parameter* owner;

    hook(step_trace& whole, parameter& part) : trace{&whole}, owner{&part} {}

    std::vector<torch::Tensor> operator()(const std::vector<torch::Tensor>& terms) override {
      if (!trace->checks_gradients_ || !trace->tracer_) return terms;
      trace->tracer_->include_this_thread();
      trace->flow_.accumulate(terms[0], {});
      return terms;
    }

    void operator()(const torch::Tensor& tensor) override {
      if (!trace->checks_gradients_) return;
      owner->version = version_of(tensor.grad());
      const auto& terms = operator_tracer::current_inputs();
      if (trace->tracer_ && !terms.empty()) trace->flow_.accumulate(tensor.grad(), terms[0]);
    }
  };

  static version version_of(const torch::Tensor& gradient) {
    return {gradient.unsafeGetTensorImpl(), gradient._version()};
  }

  [[noreturn]] static void refuse(const parameter& owner, const std::string& change) {
    throw config_error{"the gradient of '" + owner.name + "' has been " + change +
                       " before its sum, where it is this rank's alone; do that after "
                       "sum_gradients"};
  }

  void follow(const operator_tracer::call& call) {
    const auto generator = std::ranges::find_if(call.inputs, &c10::IValue::isGenerator);
    flow_.apply(call, generator != call.inputs.end() &&
                          generators_.continues(generator->toGenerator(), call.generator_state));
    // A backward pass begins by making the gradient of its loss.
    if (call.name != "ones_like") return;
    const auto& loss = call.inputs[0].toTensor();
    if (loss.numel() != 1 || !loss.grad_fn()) return;
    losses_.push_back(loss);
    if (const auto from = flow_.of(loss); from.is_random || from.stale_shape) loss_origin_ = from;
  }

  /// Has a step that was not traced computed again.
  void require_trace() {
    traces_all_steps_ = true;
    if (tracer_) return;
    throw regroup{"a gradient has changed before its sum, and the step is repeated to see how"};
  }

  void forget_gradients() {
    flow_.forget_gradients();
    for (auto& each : parameters_) each.version.reset();
  }

  std::deque<parameter> parameters_;  ///< The hooks point into it.
  unknown_generators generators_;
  dataflow flow_;
  std::set<const void*> restored_;
  std::vector<torch::Tensor> losses_;
  dataflow::origin loss_origin_;  ///< Of a loss that depends on what a restore would lose.
  std::optional<operator_tracer> tracer_;
  std::optional<std::int64_t> steps_;  ///< Since the last `restore`.
  bool checks_gradients_ = false;
  bool traces_all_steps_ = false;
};

}  // namespace stint::detail
