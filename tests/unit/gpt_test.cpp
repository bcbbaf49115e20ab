#include <numeric>

#include "gpt_support.hpp"

using doctest::Approx;

namespace {

constexpr gpt::architecture tiny{.layers = 2, .heads = 2, .width = 12, .context = 7};

using shaken_gpt = test::shaken_gpt<gpt::cpu_engine>;

/// The elements of a whole vector or matrix that `rank` holds of it as `part`.
std::vector<float> cut_out(const float* whole, const gpt::parameter<float>& part,
                           stint::position rank) {
  std::vector<float> elements;
  for (const auto& box : part.split.boxes(part.shape, rank)) {
    stint::detail::for_each_run(box, stint::detail::whole_box(part.shape), box,
                                [&](auto first, auto /*in_box*/, auto count) {
                                  elements.insert(elements.end(), whole + first,
                                                  whole + first + count);
                                });
  }
  return elements;
}

void on_group(int ranks, const std::function<void(stint::host&)>& body) {
  const test::scratch_dir dir;
  test::on_ranks(ranks, [&](int rank) {
    stint::host group{stint::bootstrap_through(dir.store(), rank, ranks)};
    body(group);
  });
}

/// Checks every `stride`th element of each gradient.
void check_against_finite_differences(const gpt::architecture& shape, std::size_t sequences,
                                      std::size_t stride) {
  shaken_gpt gpt{shape, 0.3F};
  // Shorter sequences leave numbers in the workspace where the next batch needs zeros.
  gpt.loss(test::random_text({.context = shape.context / 3}, 3 * sequences), 1);
  gpt.model.backward([](std::size_t /*index*/) {});

  const auto text = test::random_text(shape, sequences);
  const auto tokens = static_cast<double>(text.inputs.size());
  gpt.loss(text, static_cast<float>(1 / tokens));
  std::vector<std::vector<float>> reported;
  gpt.model.backward([&](std::size_t index) {
    REQUIRE(index == reported.size());
    reported.push_back(gpt.gradient(index));
  });
  REQUIRE(reported.size() == gpt.model.parameters().size());

  for (std::size_t index = 0; index < reported.size(); ++index) {
    const auto& each = gpt.model.parameters()[index];
    CAPTURE(each.name);
    std::vector<float> found;
    std::vector<float> slopes;
    for (std::size_t i = 0; i < each.count; i += stride) {
      constexpr float nudge = 1e-2F;
      const float original = each.value[i];
      each.value[i] = original + nudge;
      const double above = gpt.loss(text);
      each.value[i] = original - nudge;
      const double below = gpt.loss(text);
      each.value[i] = original;
      found.push_back(reported[index][i]);
      slopes.push_back(static_cast<float>((above - below) / (2 * nudge) / tokens));
    }
    CHECK(test::relative_error(found, slopes) < 3e-3);
  }
}

}  // namespace

TEST_SUITE_BEGIN("gpt");

TEST_CASE("every element of every gradient agrees with finite differences") {
  check_against_finite_differences(tiny, 3, 1);
}

TEST_CASE("gradients of rows that the kernels divide agree with finite differences") {
  check_against_finite_differences({.layers = 1, .heads = 1, .width = 36, .context = 70}, 1, 17);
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
    text.targets.back() = target;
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
  CHECK(gpt.step() == Approx(5 * std::sqrt(gpt.everything().count)));
  CHECK(gpt.model.parameters().front().value[0] == Approx(1 - 1e-3).epsilon(1e-6));
  CHECK(gpt.model.parameters().back().value[0] == Approx(1 - 1e-3 - 1e-4).epsilon(1e-6));
}

TEST_CASE("tensor ranks start from their parts of the whole model's weights") {
  gpt::cpu_engine whole_engine{0};
  gpt::model whole{whole_engine, tiny};
  whole.initialise(5);
  on_group(2, [&](stint::host& group) {
    gpt::cpu_engine engine{0};
    gpt::model part{engine, tiny, {.ranks = 2}};
    part.join(group);
    part.initialise(5);
    std::size_t held = 0;
    for (std::size_t index = 0; const auto& each : part.parameters()) {
      CHECK(std::vector(each.value, each.value + each.count) ==
            cut_out(whole.parameters()[index++].value, each, {group.rank(), 2}));
      held += each.count;
    }
    CHECK(held == part.values().size());
  });
}

TEST_CASE("tensor ranks find the whole model's loss, gradients and norm") {
  constexpr gpt::architecture shape{.layers = 2, .heads = 6, .width = 18, .context = 7};
  const auto text = test::random_text(shape, 3);
  shaken_gpt whole{shape, 0.3F};
  const double loss = whole.loss(text, 1);
  whole.model.backward([](std::size_t /*index*/) {});
  double squared_norm = 0;
  for (const double each : whole.gradients()) squared_norm += each * each;

  for (const auto& split : {gpt::tensor_split{2, false}, {3, false}, {3, true}}) {
    on_group(static_cast<int>(split.ranks), [&](stint::host& group) {
      const stint::position rank{group.rank(), group.size()};
      gpt::cpu_engine engine{0};
      gpt::model part{engine, shape, split};
      part.join(group);
      part.reserve(3);
      for (std::size_t index = 0; const auto& each : part.parameters()) {
        std::ranges::copy(cut_out(whole.model.parameters()[index++].value, each, rank), each.value);
      }
      double its_loss = 0;
      double its_squared_norm = 0;
      part.forward(text, &its_loss, 1);
      part.backward([](std::size_t /*index*/) {});
      gpt::gradient_norm norm{engine, part};
      group.all_reduce(norm.find_parts({0, part.values().size()}), engine.stream());
      norm.add_parts_to(&its_squared_norm);
      engine.stream().synchronize();

      CHECK(its_loss == Approx(loss).epsilon(1e-5));
      CHECK(its_squared_norm == Approx(squared_norm).epsilon(1e-5));
      for (std::size_t index = 0; const auto& each : part.parameters()) {
        CAPTURE(each.name);
        const auto expected = cut_out(whole.model.parameters()[index++].gradient, each, rank);
        CHECK(test::relative_error({each.gradient, each.gradient + each.count}, expected) < 1e-5);
      }
    });
  }
}

TEST_CASE("a partition gives each sum to one owner, and gathers what the owners have") {
  for (const std::size_t total : {100U, 3 * 1024U, 7001U}) {
    on_group(3, [&](stint::host& group) {
      const gpt::partition shares{total, {group.rank(), 3}};
      stint::cpu::stream stream;
      std::vector<std::size_t> all(total);
      std::iota(all.begin(), all.end(), 0);
      auto expected = all;
      for (auto& each : expected) each = 3 * each + 1;
      shares.reduce(all, group, stream);
      group.wait();
      for (auto& each : std::span{all}.subspan(shares.mine().first, shares.mine().count)) ++each;
      shares.gather(all, group, stream);
      group.wait();
      CHECK(all == expected);
    });
  }
}

TEST_CASE("an update has the same bits wherever its ranges are cut") {
  const auto weights_after_updates = [](std::size_t range_length) {
    shaken_gpt gpt{tiny, 0.3F};
    gpt.sum_exactly(test::samples_of(test::random_text(tiny, 3)));
    for (std::size_t first = 0; first < gpt.everything().count; first += range_length) {
      gpt::adamw optimizer{gpt.engine, gpt.model, {.steps = 200}, /*copies_weights=*/true};
      optimizer.own(gpt.everything().within({first, range_length}));
      optimizer.initialise();
      for (const float norm : {1.5F, 3.0F, 0.5F}) optimizer.update(100, norm);
      optimizer.publish_weights();
      gpt.engine.stream().synchronize();
    }
    return gpt.read(gpt.model.values().data(), gpt.everything().count);
  };
  const auto uncut = weights_after_updates(1'000'000);
  for (const std::size_t length : {3U, 37U}) CHECK(weights_after_updates(length) == uncut);
}

TEST_CASE("exact sums are the batch's, in any order of its samples") {
  shaken_gpt gpt{tiny, 0.3F};
  const auto text = test::random_text(tiny, 3);
  const double loss = gpt.loss(text, 1 / static_cast<float>(text.inputs.size()));
  gpt.model.backward([](std::size_t /*index*/) {});
  const auto of_batch = gpt.gradients();

  auto samples = test::samples_of(text);
  const double exact_loss = gpt.sum_exactly(samples);
  const auto exact = gpt.gradients();
  CHECK(exact_loss == Approx(loss).epsilon(1e-6));
  CHECK(test::relative_error(exact, of_batch) < 1e-5);
  std::ranges::reverse(samples);
  CHECK(gpt.sum_exactly(samples) == exact_loss);
  CHECK(gpt.gradients() == exact);
}

TEST_CASE("a gradient beyond the range of exact sums has a norm that is not finite") {
  shaken_gpt gpt{tiny, 0.3F};
  const auto& gain =
      *std::ranges::find(gpt.model.parameters(), "ln_f.weight", &gpt::parameter<float>::name);
  std::fill_n(gain.value, gain.count, 1e6F);
  const auto samples = test::samples_of(test::random_text(tiny, 1));
  gpt.loss(samples[0], 1);
  gpt.model.backward([](std::size_t /*index*/) {});
  CHECK(std::ranges::all_of(gpt.gradients(), stint::is_finite));
  CHECK(std::isnan(gpt.sum_exactly(samples)));
  CHECK(std::isnan(gpt.step()));
}

TEST_SUITE_END();
