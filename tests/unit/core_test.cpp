#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <set>

#include "support.hpp"

using stint::config_error;

TEST_SUITE_BEGIN("core");

TEST_CASE_TEMPLATE("a half survives the trip to float, and a tie rounds to even", Half,
                   stint::float16, stint::bfloat16) {
  const auto value_of = [](unsigned bits) {
    return static_cast<float>(std::bit_cast<Half>(static_cast<std::uint16_t>(bits)));
  };
  int wrong = 0;
  for (unsigned bits = 0; bits < 0xffff; ++bits) {
    const float value = value_of(bits);
    const float next = value_of(bits + 1);
    if (std::isnan(value)) {
      wrong += std::isnan(static_cast<float>(Half{value})) ? 0 : 1;
      continue;
    }
    wrong += Half{value}.bits == bits ? 0 : 1;
    if (std::isfinite(next) && std::isfinite(value)) {
      wrong += Half{value + (next - value) / 2}.bits == bits + bits % 2 ? 0 : 1;
    }
  }
  CHECK(wrong == 0);
  CHECK(static_cast<float>(Half{-1.5F}) == -1.5F);
  CHECK_FALSE(stint::is_finite(static_cast<float>(Half{std::numeric_limits<float>::max()})));
}

TEST_CASE("float16 has the landmarks of IEEE binary16") {
  CHECK(stint::float16{65504.0F}.bits == 0x7bff);
  CHECK(stint::float16{65520.0F}.bits == 0x7c00);
  CHECK(stint::float16{0x1p-24F}.bits == 1);
  CHECK(stint::float16{0x1p-14F}.bits == 0x400);
}

TEST_CASE("the boxes of a flat range hold exactly its elements, in order") {
  const stint::dims shape{3, 1, 4, 5};
  const auto whole = stint::detail::whole_box(shape);
  for (std::int64_t begin = 0; begin <= 60; ++begin) {
    for (auto end = begin; end <= 60; ++end) {
      const auto boxes = stint::detail::boxes_of({begin, end}, shape);
      auto next = begin;
      for (const auto& each : boxes) {
        stint::detail::for_each_run(each, whole, each, [&](auto from, auto /*to*/, auto count) {
          REQUIRE(from == next);
          next += count;
        });
      }
      REQUIRE(next == end);
      REQUIRE(boxes.size() <= 5);
    }
  }
}

TEST_CASE("a mesh places ranks with the last axis innermost") {
  const stint::mesh ranks{11, 12, {{"pipeline", 2}, {"data"}, {"tensor", 2}}};
  CHECK(ranks.along("pipeline") == stint::position{1, 2});
  CHECK(ranks.along("data") == stint::position{2, 3});
  CHECK(ranks.across_others({"data"}) == stint::position{3, 4});
  CHECK_FAILS(config_error, "no axis 'expert'", ranks.along("expert"));
  CHECK_FAILS(config_error, "5 ranks do not fill", stint::mesh(0, 5, {{"data"}, {"tensor", 2}}));
  CHECK_FAILS(config_error, "only one elastic", stint::mesh(0, 4, {{"a"}, {"b"}}));
  CHECK_FAILS(config_error, "with 'c' of 65536, the mesh's axes multiply to more than the limit",
              stint::mesh(0, 4, {{"a"}, {"b", 65536}, {"c", 65536}}));
  CHECK(stint::mesh(0, 262'144, {{"b", 512}, {"c", 512}}).along("c").count == 512);
}

TEST_CASE("a state refuses a tensor that is described wrongly") {
  stint::state state;
  std::vector<float> six(6);
  state.add("w", six, {.shape = {2, 3}});
  CHECK_FAILS(config_error, "already has 'w'", state.add("w", six));
  CHECK_FAILS(config_error, "8 elements but its view has 6",
              state.add("a", six, {.shape = {2, 4}}));
  CHECK_FAILS(config_error, "outside",
              state.add("b", six, {{4, 3}, stint::box{{3, 0}, {2, 3}}, {"x"}}));
  CHECK_FAILS(config_error, "split_over", state.add("c", six, {{4, 3}, stint::flat_range{0, 6}}));
  CHECK_FAILS(config_error, "cannot name", state.add("__metadata__", six));
  state.remove("w");
  CHECK_NOTHROW(state.add("w", six));
}

TEST_CASE("a layout takes several boxes, and a slice of them") {
  const std::vector<stint::box> columns{{{0, 2}, {3, 2}}, {{0, 6}, {3, 2}}};
  std::vector<float> mine(12);
  stint::state state;
  const auto add = [&](std::size_t count, std::vector<stint::box> boxes,
                       std::optional<stint::flat_range> slice = {}) {
    state.remove("w");
    state.add("w", std::span{mine}.first(count), {{3, 8}, std::move(boxes), {"tensor"}, slice});
    std::vector<stint::box> regions;
    auto* next = stint::view{mine}.data();
    for (const auto& each : stint::detail::state_access::of(state).blocks) {
      CHECK(std::exchange(next, next + each.bytes()) == each.data);
      regions.push_back(each.region);
    }
    return regions;
  };
  using boxes = std::vector<stint::box>;
  CHECK(add(12, columns) == columns);
  CHECK(add(8, columns, {{1, 9}}) ==
        boxes{{{0, 3}, {1, 1}}, {{1, 2}, {2, 2}}, {{0, 6}, {1, 2}}, {{1, 6}, {1, 1}}});
  CHECK(add(0, columns, {{6, 6}}) == boxes{{{0, 0}, {0, 0}}});
  CHECK_FAILS(config_error, "exceeds its region", add(12, columns, {{1, 13}}));
  CHECK_FAILS(config_error, "overlap", add(12, {columns[0], {{0, 3}, {3, 2}}}));
  CHECK_FAILS(config_error, "outside", add(12, {columns[0], {{0, 7}, {3, 2}}}));
}

TEST_CASE("options come from stint's variables, then from the innermost launcher's") {
  const auto read = [](const stint::environment& from) {
    return stint::options::from_environment(from);
  };
  CHECK(read({{"STINT_RANKS", "3"}, {"WORLD_SIZE", "8"}}).ranks == 3);
  CHECK(read({{"STINT_SPARES", "2"}, {"OMPI_COMM_WORLD_SIZE", "8"}}).ranks == 6);
  CHECK(read({{"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "4"}}).address == "127.0.0.1");
  CHECK(read({{"WORLD_SIZE", "8"}, {"LOCAL_WORLD_SIZE", "4"}}).address != "127.0.0.1");
  CHECK_FAILS(config_error, "STINT_MIN is '2x'", read({{"STINT_MIN", "2x"}}));
  CHECK_FAILS(config_error, "STINT_RUN_DIR", read({}).validate());
  CHECK_FAILS(config_error, "hang timeout",
              read({{"STINT_RUN_DIR", "x"}, {"STINT_HANG_TIMEOUT", "nan"}}).validate());
}

TEST_CASE("a stream runs in order, waits for events and keeps its first failure") {
  stint::cpu::stream first;
  stint::cpu::stream second;
  std::promise<void> gate;
  std::string order;
  first.enqueue([&] {
    gate.get_future().wait();
    order += 'a';
  });
  stint::cpu::event done;
  done.record(first);
  second.wait(done);
  second.enqueue([&] { order += 'b'; });
  gate.set_value();
  second.synchronize();
  CHECK(order == "ab");
  second.enqueue([] { throw stint::error{"a kernel failed"}; });
  CHECK_FAILS(stint::error, "a kernel failed", second.synchronize());
}

TEST_CASE("a sampler deals each sample once a pass, in one order at any world size") {
  const auto deal = [](int ranks, std::uint64_t seed) {
    std::vector<stint::sampler> samplers(static_cast<std::size_t>(ranks), {105, seed});
    std::vector<std::uint64_t> order;
    for (int step = 0; step < 30; ++step) {
      for (int rank = 0; auto& each : samplers) {
        std::ranges::copy(each.next(7, {rank++, ranks}), std::back_inserter(order));
      }
    }
    return order;
  };
  const auto alone = deal(1, 5);
  CHECK(deal(3, 5) == alone);
  CHECK(deal(9, 5) == alone);
  CHECK(deal(1, 6) != alone);
  const auto middle = alone.begin() + 105;
  CHECK(std::set(alone.begin(), middle).size() == 105);
  CHECK(std::set(middle, alone.end()).size() == 105);
  CHECK(std::ranges::max(alone) == 104);
  CHECK_FALSE(std::equal(alone.begin(), middle, middle));
}

TEST_SUITE_END();
