#include "gpt_support.hpp"

using doctest::Approx;

namespace {

constexpr gpt::architecture tiny{.layers = 2, .heads = 2, .width = 12, .context = 7};

using shaken_gpt = test::shaken_gpt<gpt::cpu_engine>;

}  // namespace

TEST_SUITE_BEGIN("gpt");

TEST_CASE("every element of every gradient agrees with finite differences") {
  shaken_gpt gpt{tiny, 0.3F};
  const auto text = test::random_text(tiny, 3);
  const auto tokens = static_cast<double>(text.inputs.size());
  gpt.loss(text, static_cast<float>(1 / tokens));
  std::vector<std::vector<float>> reported;
  gpt.model.backward([&](std::size_t index) {
    REQUIRE(index == reported.size());
    reported.push_back(gpt.gradient(index));
  });
  REQUIRE(reported.size() == gpt.model.parameters().size());

  for (std::size_t index = 0; const auto& each : gpt.model.parameters()) {
    CAPTURE(each.name);
    std::vector<float> slopes;
    for (auto& value : std::span{each.value, each.count}) {
      constexpr float nudge = 1e-2F;
      const float original = value;
      value = original + nudge;
      const double above = gpt.loss(text);
      value = original - nudge;
      const double below = gpt.loss(text);
      value = original;
      slopes.push_back(static_cast<float>((above - below) / (2 * nudge) / tokens));
    }
    CHECK(test::relative_error(reported[index++], slopes) < 3e-3);
  }
}

TEST_CASE("a prediction does not see the tokens after it") {
  shaken_gpt gpt{tiny, 0.3F};
  auto text = test::random_text(tiny, 1);
  const auto six = gpt.loss({6,
                             {text.inputs.begin(), text.inputs.end() - 1},
                             {text.targets.begin(), text.targets.end() - 1}});
  // Over all targets, the last position's probabilities add up to 1 only if the rest is `six`.
  double total = 0;
  for (int target = 0; target < 256; ++target) {
    text.targets.back() = static_cast<std::uint8_t>(target);
    total += std::exp(six - gpt.loss(text));
  }
  CHECK(total == Approx(1).epsilon(1e-4));
}

TEST_CASE("the rate warms up, then falls along a cosine") {
  const gpt::recipe recipe{.steps = 2000};
  CHECK(recipe.rate_at(0) == Approx(1e-3 / 101).scale(0));
  CHECK(recipe.rate_at(100) == Approx(1e-3).scale(0));
  CHECK(recipe.rate_at(1050) == Approx(5.5e-4).scale(0));
  CHECK(recipe.rate_at(2000) == Approx(1e-4).scale(0));
}

TEST_CASE("AdamW's first step is the rate long, and only matrices decay") {
  shaken_gpt gpt{tiny, 0.3F};
  for (const auto& each : gpt.model.parameters()) {
    std::fill_n(each.value, each.count, 1.0F);
    std::fill_n(each.gradient, each.count, 5.0F);
  }
  CHECK(gpt.step() == Approx(5 * std::sqrt(gpt.model.parameter_count())));
  CHECK(gpt.model.parameters().front().value[0] == Approx(1 - 1e-3).epsilon(1e-6));
  CHECK(gpt.model.parameters().back().value[0] == Approx(1 - 1e-3 - 1e-4).epsilon(1e-6));
}

TEST_SUITE_END();
