#include <numbers>

#include "gpt_support.hpp"

using doctest::Approx;

namespace {

constexpr gpt::architecture tiny{.layers = 2, .heads = 2, .width = 12, .context = 7};

using shaken_gpt = test::shaken_gpt<gpt::cpu_engine>;

/// The elements of a whole tensor that a shard holds.
std::vector<float> cut_out(const std::vector<float>& whole, const stint::parameter_shard& shard) {
  std::vector<float> elements;
  for (const auto& box : std::get<std::vector<stint::box>>(shard.where.region)) {
    stint::detail::for_each_run(box, stint::detail::whole_box(shard.where.shape), box,
                                [&](auto first, auto /*in_box*/, auto count) {
                                  elements.insert(elements.end(), whole.data() + first,
                                                  whole.data() + first + count);
                                });
  }
  return {elements.begin() + shard.range.begin, elements.begin() + shard.range.end};
}

/// Checks every `stride`th element of each matrix, and all of each vector.
void check_against_finite_differences(const gpt::architecture& shape, std::size_t sequences,
                                      std::size_t stride) {
  shaken_gpt gpt{shape, 0.3F};
  // Shorter sequences leave numbers in the workspace where the next batch needs zeros.
  gpt.differentiate(test::random_text({.context = shape.context / 3}, 3 * sequences));

  const auto text = test::random_text(shape, sequences);
  gpt.differentiate(text);
  for (const auto& named : gpt.gradients()) {
    CAPTURE(named.first);
    const auto weights = gpt.shards.at(named.first).weights;
    const bool is_matrix = gpt.shards.at(named.first).where.shape.size() > 1;
    std::vector<float> found;
    std::vector<float> slopes;
    for (std::size_t i = 0; i < weights.size(); i += is_matrix ? stride : 1) {
      constexpr float nudge = 1e-2F;
      const float original = weights[i];
      weights[i] = original + nudge;
      const double above = gpt.loss(text);
      weights[i] = original - nudge;
      const double below = gpt.loss(text);
      weights[i] = original;
      found.push_back(named.second[i]);
      slopes.push_back(static_cast<float>((above - below) / (2 * nudge)));
    }
    CHECK(test::relative_error(found, slopes) < 3e-3);
  }
}

void check_against_one_rank(const gpt::architecture& shape, int ranks,
                            const gpt::parallelism& layout) {
  const auto text = test::random_text(shape, 3);
  shaken_gpt whole{shape, 0.3F};
  const double loss = whole.differentiate(text);
  const auto expected = whole.gradients();
  const test::scratch_dir dir;
  test::on_ranks(ranks, [&](int rank) {
    shaken_gpt part{shape, 0.3F, layout, stint::bootstrap_through(dir.store(), rank, ranks)};
    std::array losses{part.differentiate(text) / layout.tensor_ranks};
    part.gen.world().all_reduce(losses, part.engine.stream());
    part.network.wait();
    CHECK(losses[0] == Approx(loss).epsilon(1e-5));
    CHECK(part.norm == Approx(whole.norm).epsilon(1e-5));
    for (const auto& named : part.gradients()) {
      const auto wanted = cut_out(expected.at(named.first), part.shards.at(named.first));
      for (std::size_t i = 0; i < wanted.size(); ++i) {
        if (std::abs(named.second[i] - wanted[i]) > 1e-5 * whole.norm) FAIL(named.first);
      }
    }
  });
}

}  // namespace

TEST_SUITE_BEGIN("gpt");

TEST_CASE("every element of every gradient agrees with finite differences") {
  check_against_finite_differences(tiny, 3, 1);
}

TEST_CASE("gradients of rows that the kernels divide agree with finite differences") {
  check_against_finite_differences({.layers = 1, .heads = 1, .width = 36, .context = 70}, 1, 17);
}

TEST_CASE("gradients of a router and its experts agree with finite differences") {
  // With two experts every token goes to both, so no nudge changes a choice.
  check_against_finite_differences(
      {.layers = 1, .heads = 2, .width = 12, .context = 7, .experts = 2, .balance = 0}, 3, 3);
}

TEST_CASE("the loss for balance turns the router away from the experts that are chosen") {
  gpt::architecture shape{.layers = 1, .heads = 1, .width = 4, .context = 7, .experts = 3};
  const auto router_gradient = [&](float balance) {
    shape.balance = balance;
    shaken_gpt gpt{shape, 0.3F};
    // Every token gets the same input, and chooses experts 0 and 1.
    std::ranges::fill(gpt.shards.at("h.0.ln_2.weight").weights, 0);
    std::ranges::fill(gpt.shards.at("h.0.ln_2.bias").weights, 1);
    for (int i = 0; auto& each : gpt.shards.at("h.0.router.weight").weights)
      each = i++ % 3 == 2 ? -0.25F * std::numbers::ln2_v<float> : 0;
    gpt.differentiate(test::random_text(shape, 2));
    return gpt.gradients().at("h.0.router.weight");
  };
  // The loss is 3 (p0 + p1) / 2, at the probabilities 0.4, 0.4 and 0.2.
  const auto with = router_gradient(1);
  const auto without = router_gradient(0);
  CHECK(with[0] - without[0] == Approx(0.12).epsilon(1e-4));
  CHECK(with[2] - without[2] == Approx(-0.24).epsilon(1e-4));
}

TEST_CASE("a prediction does not see the tokens after it") {
  shaken_gpt gpt{tiny, 0.3F};
  auto text = test::random_text(tiny, 1);
  const auto six = 6 * gpt.loss({6,
                                 {text.inputs.begin(), text.inputs.end() - 1},
                                 {text.targets.begin(), text.targets.end() - 1}});
  // Over all targets, the last position's probabilities add up to 1 only if the rest is `six`.
  double total = 0;
  for (int target = 0; target < 256; ++target) {
    text.targets.back() = target;
    total += std::exp(six - 7 * gpt.loss(text));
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
  std::size_t count = 0;
  for (const auto& [name, shard] : gpt.shards) {
    std::ranges::fill(shard.weights, 1.0F);
    count += shard.weights.size();
  }
  gpt.parameters.backward(gpt.engine.stream(), [](const stint::gathered_unit& unit) {
    std::ranges::fill(unit.all_gradients.as<float>(), 5.0F);
  });
  gpt.norm = gpt.parameters.gradient_norm(gpt.engine.stream());
  CHECK(gpt.norm == Approx(5 * std::sqrt(count)));
  gpt.step();
  CHECK(gpt.shards.at("ln_f.bias").weights[0] == Approx(1 - 1e-3).epsilon(1e-6));
  CHECK(gpt.shards.at("wte.weight").weights[0] == Approx(1 - 1e-3 - 1e-4).epsilon(1e-6));
}

TEST_CASE("every layout finds one rank's loss, gradients and norm") {
  constexpr gpt::architecture dense{.layers = 5, .heads = 6, .width = 18, .context = 7};
  check_against_one_rank(dense, 2, {.tensor_ranks = 2});
  check_against_one_rank(dense, 3, {.tensor_ranks = 3, .exact = true});
  check_against_one_rank(dense, 4, {.zero = true, .micro_batches = 2});
  check_against_one_rank(dense, 4, {.fsdp = true, .shard_ranks = 2});
  check_against_one_rank(dense, 3, {.pipeline_ranks = 3, .micro_batches = 4});
  check_against_one_rank(
      dense, 8,
      {.fsdp = true, .tensor_ranks = 2, .pipeline_ranks = 2, .interleave = 2, .micro_batches = 2});

  constexpr gpt::architecture sparse{
      .layers = 2, .heads = 2, .width = 12, .context = 7, .experts = 8};
  check_against_one_rank(sparse, 4, {.expert_ranks = 4});
  check_against_one_rank(
      sparse, 8, {.fsdp = true, .pipeline_ranks = 2, .micro_batches = 2, .expert_ranks = 2});
}

TEST_CASE("a replica's own gradient is the same at each try, and leaves the step's alone") {
  shaken_gpt gpt{tiny, 0.3F, {.micro_batches = 2}};
  const auto text = test::random_text(tiny, 3);
  const auto local = [&](const gpt::batch& given) {
    const auto found = gpt.network.local_gradient(given, 1).read(gpt.engine.stream());
    return std::vector(found.begin(), found.end());
  };
  gpt.differentiate(text);
  const auto summed = gpt.gradients();
  const auto first = local(text);
  CHECK(local(text.share({0, 3})) != first);
  CHECK(local(text) == first);
  CHECK(gpt.gradients() == summed);
}

TEST_CASE("exact sums are the batch's, in any order of its samples") {
  shaken_gpt plain{tiny, 0.3F};
  shaken_gpt exact{tiny, 0.3F, {.exact = true}};
  const auto text = test::random_text(tiny, 3);
  const double loss = exact.differentiate(text);
  const auto gradients = exact.gradients();
  CHECK(loss == Approx(plain.differentiate(text)).epsilon(1e-6));
  for (const auto& [name, expected] : plain.gradients())
    CHECK(test::relative_error(gradients.at(name), expected) < 1e-5);
  CHECK(exact.differentiate(test::reversed(text)) == loss);
  CHECK(exact.gradients() == gradients);
}

TEST_CASE("a gradient beyond the range of exact sums has a norm that is not finite") {
  for (const bool is_exact : {false, true}) {
    shaken_gpt gpt{tiny, 0.3F, {.exact = is_exact}};
    std::ranges::fill(gpt.shards.at("ln_f.weight").weights, 1e6F);
    CHECK(std::isnan(gpt.differentiate(test::random_text(tiny, 1))) == is_exact);
    CHECK(std::isfinite(gpt.norm) != is_exact);
  }
}

TEST_SUITE_END();
