#include "model.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <ranges>

#include <stint/metrics/mfu.hpp>

namespace gpt {
namespace {

std::size_t count_parameters(const architecture& shape) {
  const auto w = shape.width;
  return (vocabulary + shape.context + 2) * w + shape.layers * (12 * w * w + 13 * w);
}

}  // namespace

model::model(const architecture& shape, std::uint64_t seed)
    : shape_{shape}, values_(count_parameters(shape)), gradients_(values_.size()) {
  std::mt19937_64 random{seed};
  std::size_t offset = 0;
  const auto take = [&](const std::string& name, const stint::dims& extents) -> parameter {
    const auto count = static_cast<std::size_t>(extents[0] * (extents.size() > 1 ? extents[1] : 1));
    const parameter next{{&values_[offset], count}, {&gradients_[offset], count}};
    tensors_.push_back({next, name, extents, offset});
    offset += count;
    return next;
  };
  const auto matrix = [&](const std::string& name, std::size_t rows, std::size_t columns,
                          float deviation) {
    const auto next = take(name + ".weight", {std::int64_t(rows), std::int64_t(columns)});
    std::normal_distribution<float> normal{0, deviation};
    std::ranges::generate(next.value, [&] { return normal(random); });
    return next;
  };
  const auto w = shape.width;
  const auto dense = [&](const std::string& name, std::size_t in, std::size_t out,
                         float deviation) {
    return linear{matrix(name, in, out, deviation), take(name + ".bias", {std::int64_t(out)})};
  };
  const auto norm = [&](const std::string& name) {
    const auto gain = take(name + ".weight", {std::int64_t(w)});
    std::ranges::fill(gain.value, 1.0F);
    return layer_norm{gain, take(name + ".bias", {std::int64_t(w)})};
  };

  constexpr float usual = 0.02F;
  const float into_residual = usual / std::sqrt(2 * static_cast<float>(shape.layers));
  embed_ = {matrix("wte", vocabulary, w, usual), matrix("wpe", shape.context, w, usual), w};
  for (std::size_t layer = 0; layer < shape.layers; ++layer) {
    const auto h = "h." + std::to_string(layer);
    blocks_.push_back({norm(h + ".ln_1"), dense(h + ".attn.c_attn", w, 3 * w, usual),
                       attention{shape.heads, w}, dense(h + ".attn.c_proj", w, w, into_residual),
                       norm(h + ".ln_2"), dense(h + ".mlp.c_fc", w, 4 * w, usual), gelu{},
                       dense(h + ".mlp.c_proj", 4 * w, w, into_residual)});
  }
  final_norm_ = norm("ln_f");
  std::ranges::reverse(tensors_);
}

double model::flops_per_token() const {
  const auto n = [](std::size_t size) { return static_cast<std::int64_t>(size); };
  return stint::flops_per_token({n(values_.size() - embed_.positions.value.size()),
                                 n(shape_.layers), n(shape_.width), n(shape_.context)});
}

void model::forward(std::span<const std::uint8_t> text, std::size_t length) {
  embed_.forward(text, length, residual_);
  for (auto& b : blocks_) {
    add(b.mix.forward(b.attend.forward(b.qkv.forward(b.norm_1.forward(residual_)), length)),
        residual_);
    add(b.contract.forward(b.activate.forward(b.expand.forward(b.norm_2.forward(residual_)))),
        residual_);
  }
  embed_.project(final_norm_.forward(residual_), logits_);
}

double model::loss(const batch& text, float scale) {
  if (text.inputs.empty()) return 0;
  forward(text.inputs, text.length);
  return cross_entropy(logits_, text.targets, scale);
}

void model::backward(const batch& text, const std::function<void(std::size_t)>& on_gradient) {
  std::size_t reported = 0;
  const auto report_down_to = [&](const parameter& last) {
    while (reported < tensors_.size() && tensors_[reported].value.data() >= last.value.data()) {
      on_gradient(reported++);
    }
  };
  if (text.inputs.empty()) {
    std::ranges::fill(gradients_, 0.0F);
    return report_down_to(embed_.tokens);
  }

  std::ranges::fill(residual_, 0.0F);
  embed_.project_backward(logits_, narrow_);
  final_norm_.backward(narrow_, residual_);
  for (auto& b : std::views::reverse(blocks_)) {
    b.contract.backward(residual_, wide_);
    b.activate.backward(wide_);
    b.expand.backward(wide_, narrow_);
    b.norm_2.backward(narrow_, residual_);
    b.mix.backward(residual_, narrow_);
    b.attend.backward(narrow_, dqkv_);
    b.qkv.backward(dqkv_, narrow_);
    b.norm_1.backward(narrow_, residual_);
    report_down_to(b.norm_1.weight);
  }
  embed_.backward(text.inputs, text.length, residual_);
  report_down_to(embed_.tokens);
}

std::string model::generate(std::string prompt, std::size_t count, std::uint64_t seed) {
  constexpr float temperature = 0.8F;
  std::mt19937_64 random{seed};
  for (std::size_t i = 0; i < count; ++i) {
    const auto length = std::min(prompt.size(), shape_.context);
    const std::vector<std::uint8_t> window(prompt.end() - std::ptrdiff_t(length), prompt.end());
    forward(window, length);
    const auto last = std::span{logits_}.last(vocabulary);
    for (auto& logit : last) logit /= temperature;
    softmax(last);
    prompt += static_cast<char>(std::discrete_distribution<int>{last.begin(), last.end()}(random));
  }
  return prompt;
}

}  // namespace gpt
