#include <atomic>
#include <cmath>
#include <set>

#include "plain_generation.hpp"

namespace {

using generation = test::plain_generation<stint::host>;
using stint::dtype;

/// Sizes that are no multiples of the alignment, and a unit that leaves most ranks without a shard.
std::vector<stint::parameter_unit> four_units(const stint::data_axes& axes = {},
                                              bool stays_gathered = false) {
  std::vector<stint::parameter_unit> units;
  for (const std::int64_t rows : {7, 31, 1, 31}) {
    const auto name = "unit" + std::to_string(units.size());
    units.push_back({{{name + ".weight", {.shape = {rows, 19}}}, {name + ".bias", {.shape = {5}}}},
                     axes,
                     stays_gathered});
  }
  return units;
}

/// A small whole number, which every type holds and adds exactly.
float pattern(const std::string& name, std::int64_t index) {
  return static_cast<float>((std::hash<std::string>{}(name) + std::size_t(index)) % 5);
}

template <class Action>
void with_elements(auto data, Action action) {
  data.type() == dtype::f32 ? action(data.template as<float>())
                            : action(data.template as<stint::bfloat16>());
}

/// A model whose every weight is `pattern` plus an offset, and whose gradient on each rank is
/// `pattern` too. It computes on the calling thread.
struct patterned_model {
  patterned_model(generation& given, std::vector<stint::parameter_unit> layout,
                  stint::sharding_options options = {})
      : gen{&given}, units{std::move(layout)}, parameters{state, std::move(options)} {
    parameters.join(given, stream, units);
    parameters.initialise(stream, [](const stint::parameter_shard& shard) {
      for (auto i = shard.range.begin; auto& each : shard.weights) each = pattern(shard.name, i++);
    });
    given.restore(state);
  }

  void compute(const stint::gathered_unit& unit) {
    for (std::size_t index = 0; const auto& each : units[unit.unit].parameters) {
      with_elements(unit.weights(index), [&](auto weights) {
        for (std::int64_t i = 0; const auto weight : weights)
          wrong += float(weight) != pattern(each.name, i++) + offset;
      });
      if (unit.all_gradients.count() > 0) add_pattern(each.name, unit.gradient(index));
      ++index;
    }
  }

  static void add_pattern(const std::string& name, stint::view to) {
    with_elements(to, [&]<class T>(std::span<T> gradient) {
      for (std::int64_t i = 0; auto& term : gradient) term = T(float(term) + pattern(name, i++));
    });
  }

  void run_passes(int passes) {
    const auto both = [&](const stint::gathered_unit& unit) { compute(unit); };
    for (int pass = 0; pass < passes; ++pass) {
      parameters.forward(stream, both);
      parameters.backward(stream, both, passes);
    }
  }

  /// Checks that each gradient is `terms` times the pattern, and gives the elements that it
  /// updated.
  std::size_t update(int terms) {
    std::size_t updated = 0;
    parameters.update(stream, [&](const stint::parameter_shard& shard) {
      for (auto i = shard.range.begin; const auto each : shard.gradient)
        wrong += each != float(terms) * pattern(shard.name, i++);
      for (auto& each : shard.weights) ++each;
      updated += shard.weights.size();
    });
    ++offset;
    gen->end_step();
    return updated;
  }

  double norm_of_pattern() const {
    double squares = 0;
    for (const auto& unit : units) {
      for (const auto& each : unit.parameters) {
        for (auto i = stint::detail::count_elements(each); i-- > 0;)
          squares += std::pow(pattern(each.name, i), 2);
      }
    }
    return std::sqrt(squares);
  }

  generation* gen;
  std::vector<stint::parameter_unit> units;
  stint::state state;
  stint::sharded_parameters<stint::host> parameters;
  stint::cpu::stream stream;
  float offset = 0;
  int wrong = 0;
};

constexpr std::size_t all_elements = (7 + 31 + 1 + 31) * 19 + 4 * 5;

void check_three_steps(generation& gen, const stint::data_axes& axes, bool stays_gathered,
                       const stint::sharding_options& options) {
  patterned_model model{gen, four_units(axes, stays_gathered), options};
  for (const int passes : {1, 3, 2}) {
    const int terms = passes * gen.mesh().size();
    model.run_passes(passes);
    CHECK(model.parameters.gradient_norm(model.stream) ==
          doctest::Approx(terms * model.norm_of_pattern()).epsilon(1e-7));
    std::array updated{model.update(terms)};
    if (!axes.shard.empty()) gen.group(axes.shard).all_reduce(updated, model.stream);
    gen.world().wait(model.stream);
    CHECK(updated[0] == all_elements);
  }
  CHECK(model.wrong == 0);
}

const auto& blocks_of(const stint::state& whole) {
  return stint::detail::state_access::of(whole).blocks;
}

}  // namespace

TEST_SUITE_BEGIN("sharded_parameters");

TEST_CASE("each way to divide the parameters gathers the weights and sums the gradients") {
  const std::vector<stint::sharding_options> formats{
      {},
      {.weight_type = dtype::bf16},
      {.weight_type = dtype::bf16, .gradient_type = dtype::bf16},
      {.exact = stint::fixed_point{64, 256}}};
  const auto check_all = [&](generation& gen, const stint::data_axes& axes) {
    for (const auto& options : formats) {
      for (const bool stays_gathered : {false, true})
        check_three_steps(gen, axes, stays_gathered, options);
    }
  };
  for (const int ranks : {1, 3}) {
    test::on_mesh(ranks, {{"data"}}, [&](generation& gen) {
      check_all(gen, {});
      check_all(gen, {.shard = "", .replica = "data"});
    });
  }
  test::on_mesh(4, {{"replica"}, {"shard", 2}},
                [&](generation& gen) { check_all(gen, {"shard", "replica"}); });
}

TEST_CASE("weights and gradients pass through two buffers each, and no unit is gathered in vain") {
  test::on_mesh(2, {{"data"}}, [](generation& gen) {
    patterned_model model{gen, four_units()};
    int gathers = 0;
    stint::detail::call_hooks::attach(
        gen.group("data"),
        [&](const stint::operation& made) { gathers += made.kind == stint::call_kind::all_gather; },
        nullptr);
    std::set<const std::byte*> weights;
    std::set<const std::byte*> gradients;
    std::vector<int> gathers_at_visit;
    const auto note = [&](const stint::gathered_unit& unit) {
      weights.insert(unit.all_weights.data());
      if (unit.all_gradients.count() > 0) gradients.insert(unit.all_gradients.data());
      gathers_at_visit.push_back(gathers);
    };
    model.parameters.forward(model.stream, note);
    model.parameters.backward(model.stream, note);
    model.parameters.gradient_norm(model.stream);
    CHECK(weights.size() == 2);
    CHECK(gradients.size() == 2);
    // Each visit finds the next unit's gather under way, and backward begins with two at hand.
    CHECK(gathers_at_visit == std::vector{2, 3, 4, 4, 4, 5, 6, 6});
  });
}

TEST_CASE("a unit that is visited twice sums both visits' gradients") {
  test::on_mesh(2, {{"data"}}, [](generation& gen) {
    auto units = four_units();
    units[0].stays_gathered = true;
    patterned_model model{gen, units};
    const std::vector<std::size_t> order{0, 1, 2, 3, 0};
    for (int pass = 0; pass < 2; ++pass)
      model.parameters.backward(order, model.stream, [&](auto& unit) { model.compute(unit); }, 2);
    model.parameters.update(model.stream, [&](const stint::parameter_shard& shard) {
      const float terms = shard.name.starts_with("unit0") ? 8 : 4;
      for (auto i = shard.range.begin; const auto each : shard.gradient)
        model.wrong += each != terms * pattern(shard.name, i++);
    });
    CHECK(model.wrong == 0);
  });
}

TEST_CASE("a gradient that is not written is zero, and a unit without a pass is not updated") {
  test::on_mesh(2, {{"data"}}, [](generation& gen) {
    patterned_model model{gen, four_units()};
    model.run_passes(1);
    model.update(2);
    model.parameters.backward(std::vector<std::size_t>{3, 1}, model.stream, [](auto& /*unit*/) {});
    CHECK(model.parameters.gradient_norm(model.stream) == 0);
    std::set<std::string> updated;
    model.parameters.update(model.stream,
                            [&](auto& shard) { updated.insert(shard.name.substr(0, 5)); });
    CHECK(updated == std::set<std::string>{"unit1", "unit3"});
  });
}

TEST_CASE("the norm has the same bits on any number of ranks, and shows what is not finite") {
  const auto norm_on = [](int ranks, float first) {
    std::atomic<double> found;
    test::on_mesh(ranks, {{"data"}}, [&](generation& gen) {
      patterned_model model{gen, four_units()};
      model.parameters.backward(model.stream, [&](const stint::gathered_unit& unit) {
        if (gen.mesh().rank() > 0) return;
        const auto gradient = unit.gradient(0).as<float>();
        for (int i = 0; auto& each : gradient) each = std::exp(std::sin(float(++i)) * 9);
        gradient[0] = first;
      });
      found = model.parameters.gradient_norm(model.stream);
    });
    return found.load();
  };
  for (const int ranks : {2, 3, 5}) CHECK(norm_on(ranks, 1) == norm_on(1, 1));
  CHECK(norm_on(2, 3e38F) == doctest::Approx(2 * 3e38));
  CHECK(std::isinf(norm_on(2, NAN)));
  CHECK(std::isinf(norm_on(2, -INFINITY)));
}

TEST_CASE("what tensor ranks share counts once in the norm") {
  test::on_mesh(4, {{"data"}, {"tensor", 2}}, [](generation& gen) {
    const auto rows = gen.mesh().along("tensor").share_of(600);
    const stint::parameter cut{"cut", {.shape = {600}, .region = rows, .split_over = {"tensor"}}};
    patterned_model model{gen, {{{cut, {"whole", {.shape = {300}}}}}}};
    model.parameters.backward(model.stream, [](const stint::gathered_unit& unit) {
      for (const std::size_t i : {0U, 1U}) std::ranges::fill(unit.gradient(i).as<float>(), 1);
    });
    CHECK(model.parameters.gradient_norm(model.stream) == 2 * 30);
  });
}

TEST_CASE("a shard that stays keeps its memory, and one that has gone leaves the state") {
  test::on_mesh(2, {{"data"}}, [](generation& gen) {
    patterned_model model{gen, four_units(), {.optimizer_state = {"momentum"}}};
    const auto& names = stint::detail::state_access::of(model.state).names;
    CHECK(names.contains("momentum.unit3.weight"));
    const auto* before = blocks_of(model.state).begin()->data;
    model.units.pop_back();
    gen.regroup();
    model.parameters.join(gen, model.stream, model.units);
    gen.restore(model.state);
    CHECK(!names.contains("unit3.weight"));
    CHECK(!names.contains("momentum.unit3.weight"));
    CHECK(blocks_of(model.state).begin()->data == before);
    model.run_passes(1);
    model.update(2);
    CHECK(model.wrong == 0);
  });
}

TEST_CASE("slips in the use of sharded parameters are refused by name") {
  test::on_mesh(1, {{"data"}}, [](generation& gen) {
    using stint::config_error;
    patterned_model model{gen, four_units()};
    auto& parameters = model.parameters;
    auto& stream = model.stream;
    const auto nothing = [](const auto& /*given*/) {};
    CHECK_FAILS(config_error, "no backward pass", parameters.update(stream, nothing));
    parameters.backward(stream, nothing, 2);
    CHECK_FAILS(config_error, "'unit0.weight' has had fewer", parameters.gradient_norm(stream));
    parameters.backward(stream, nothing, 2);
    parameters.gradient_norm(stream);
    CHECK_FAILS(config_error, "tell `backward` how many", parameters.backward(stream, nothing));
    CHECK_FAILS(
        config_error, "in another's callback",
        parameters.forward(stream, [&](auto& /*unit*/) { parameters.forward(stream, nothing); }));
    CHECK_FAILS(config_error, "needs stays_gathered",
                parameters.forward(std::vector<std::size_t>{1, 1}, stream, nothing));
    CHECK_FAILS(config_error, "no unit 4",
                parameters.forward(std::vector<std::size_t>{4}, stream, nothing));
    CHECK_FAILS(config_error, "before its restore", parameters.join(gen, stream, model.units));
    gen.regroup();
    CHECK_FAILS(config_error, "'w' needs a shape", parameters.join(gen, stream, {{{{"w"}}}}));
    CHECK_FAILS(config_error, "must join", parameters.forward(stream, nothing));
    CHECK_FAILS(config_error, "needs a shard axis",
                parameters.join(gen, stream, four_units({.shard = ""})));
    CHECK_FAILS(config_error, "not as I32",
                stint::sharded_parameters<stint::host>(model.state, {.weight_type = dtype::i32}));
  });
}

TEST_CASE("a pass is refused unless the shards have values, and belong to a live generation") {
  using stint::config_error;
  const auto nothing = [](const auto& /*given*/) {};
  stint::state state;
  stint::sharded_parameters<stint::host> parameters{state};
  stint::cpu::stream stream;
  test::on_mesh(1, {{"data"}}, [&](generation& gen) {
    parameters.join(gen, stream, four_units());
    CHECK_FAILS(config_error, "no weights before", parameters.forward(stream, nothing));
    gen.restore(state);
    CHECK_FAILS(config_error, "calls `initialise`", parameters.forward(stream, nothing));
    parameters.initialise(stream, nothing);
    parameters.forward(stream, nothing);

    gen.regroup();
    gen.restore(state);
    CHECK_FAILS(config_error, "must join each", parameters.forward(stream, nothing));
    gen.regroup();
    parameters.join(gen, stream, four_units());
    gen.restore(state);
    parameters.forward(stream, nothing);
  });
  CHECK_FAILS(config_error, "serve only in it", parameters.forward(stream, nothing));
}

TEST_CASE("ranks that list their units in different orders are refused") {
  test::on_mesh(2, {{"data"}}, [](generation& gen) {
    auto units = four_units();
    if (gen.mesh().rank() == 1) std::swap(units[1], units[3]);
    CHECK_FAILS(stint::config_error, "in one order", patterned_model(gen, units));
  });
}

TEST_CASE("weights that a commit has changed through their flat shards are gathered again") {
  test::on_mesh(2, {{"data"}}, [](generation& gen) {
    patterned_model model{gen, four_units({}, /*stays_gathered=*/true)};
    model.run_passes(1);
    model.parameters.gradient_norm(model.stream);
    for (std::size_t unit = 0; unit < model.units.size(); ++unit) {
      for (auto& each : model.parameters.weights_of(unit).as<float>()) ++each;
    }
    ++model.offset;
    gen.end_step();
    model.run_passes(1);
    model.parameters.gradient_norm(model.stream);
    model.parameters.discard_gradients();
    model.run_passes(2);
    model.update(4);
    CHECK(model.wrong == 0);
  });
}

TEST_CASE("an object that is made anew in each generation takes over the state's shards") {
  test::on_mesh(1, {{"data"}}, [](generation& gen) {
    stint::state state;
    stint::cpu::stream stream;
    for (const bool is_first : {true, false}) {
      stint::sharded_parameters<stint::host> parameters{state};
      parameters.join(gen, stream, four_units());
      if (is_first) parameters.initialise(stream, [](auto& shard) { shard.weights[0] = 7; });
      CHECK(blocks_of(state).is_all_held() != is_first);
      gen.restore(state);
      parameters.forward(stream, [](const stint::gathered_unit& unit) {
        CHECK(unit.weights(0).as<float>()[0] == 7);
      });
      gen.regroup();
    }
  });
}

TEST_CASE("an elastic axis that a gradient is not summed over is refused") {
  test::on_mesh(2, {{"replica"}, {"shard", 1}}, [](generation& gen) {
    CHECK_FAILS(stint::config_error, "the axis 'replica'",
                patterned_model(gen, four_units({.shard = "shard"})));
  });
}

TEST_SUITE_END();
