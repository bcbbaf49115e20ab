#include <cmath>
#include <random>

#include "gpt/adamw.hpp"
#include "gpt/model.hpp"
#include "support.hpp"

using doctest::Approx;

namespace {

constexpr gpt::architecture tiny{.layers = 2, .heads = 2, .width = 12, .context = 7};

gpt::batch random_text(std::size_t sequences) {
  std::mt19937 random{3};
  gpt::batch text{tiny.context};
  for (std::size_t i = 0; i < sequences * tiny.context; ++i) {
    text.inputs.push_back(static_cast<std::uint8_t>(random() % 9));
    text.targets.push_back(static_cast<std::uint8_t>(random() % 9));
  }
  return text;
}

/// Far enough from the initial values that no term of the gradient is negligible.
void shake(const gpt::model& model) {
  std::mt19937 random{2};
  for (const auto& each : model.tensors()) {
    for (auto& value : each.value) value += std::normal_distribution<float>{0, 0.3F}(random);
  }
}

}  // namespace

TEST_SUITE_BEGIN("gpt");

TEST_CASE("every element of every gradient agrees with finite differences") {
  gpt::model model{tiny, 1};
  shake(model);
  const auto text = random_text(3);
  const auto tokens = static_cast<double>(text.inputs.size());
  model.loss(text, static_cast<float>(1 / tokens));
  std::vector<std::vector<float>> reported;
  model.backward(text, [&](std::size_t index) {
    REQUIRE(index == reported.size());
    const auto gradient = model.tensors()[index].gradient;
    reported.emplace_back(gradient.begin(), gradient.end());
  });
  REQUIRE(reported.size() == model.tensors().size());

  for (std::size_t index = 0; const auto& each : model.tensors()) {
    CAPTURE(each.name);
    double squared_error = 0;
    double squared_size = 0;
    for (std::size_t i = 0; i < each.value.size(); ++i) {
      constexpr float nudge = 1e-2F;
      const float original = each.value[i];
      each.value[i] = original + nudge;
      const double above = model.loss(text);
      each.value[i] = original - nudge;
      const double below = model.loss(text);
      each.value[i] = original;
      const double slope = (above - below) / (2 * nudge) / tokens;
      squared_error += std::pow(slope - reported[index][i], 2);
      squared_size += slope * slope;
    }
    CHECK(std::sqrt(squared_error / squared_size) < 3e-3);
    ++index;
  }
}

TEST_CASE("a prediction does not see the tokens after it") {
  gpt::model model{tiny, 1};
  shake(model);
  auto text = random_text(1);
  model.loss(text, 1);
  const auto first_six = [&] {
    const auto six = model.loss({6,
                                 {text.inputs.begin(), text.inputs.end() - 1},
                                 {text.targets.begin(), text.targets.end() - 1}});
    // Over all targets, the last position's probabilities add up to 1 only if the rest is `six`.
    double total = 0;
    for (int target = 0; target < 256; ++target) {
      text.targets.back() = static_cast<std::uint8_t>(target);
      total += std::exp(six - model.loss(text));
    }
    return total;
  };
  CHECK(first_six() == Approx(1).epsilon(1e-4));
}

TEST_CASE("the rate warms up, then falls along a cosine") {
  const gpt::recipe recipe{.steps = 2000};
  CHECK(recipe.rate_at(0) == Approx(1e-3 / 101).scale(0));
  CHECK(recipe.rate_at(100) == Approx(1e-3).scale(0));
  CHECK(recipe.rate_at(1050) == Approx(5.5e-4).scale(0));
  CHECK(recipe.rate_at(2000) == Approx(1e-4).scale(0));
}

TEST_CASE("AdamW's first step is the rate long, and only matrices decay") {
  gpt::model model{tiny, 1};
  for (const auto& each : model.tensors()) {
    std::ranges::fill(each.value, 1.0F);
    std::ranges::fill(each.gradient, 5.0F);
  }
  gpt::adamw optimizer{model, {.steps = 200}};
  CHECK(optimizer.gradient_norm() == Approx(5 * std::sqrt(model.parameter_count())));
  optimizer.update(100, optimizer.gradient_norm());
  CHECK(model.tensors().front().value[0] == Approx(1 - 1e-3).epsilon(1e-6));
  CHECK(model.tensors().back().value[0] == Approx(1 - 1e-3 - 1e-4).epsilon(1e-6));
}

TEST_SUITE_END();
