// Which groups a generation makes, and with what settings.
#include <stint/elastic/detail/groups/group_plan.hpp>

#include "support.hpp"

using stint::config_error;
using namespace stint::detail;

namespace {

/// A backend that remembers the last settings that it was given.
struct recording_host : stint::host {
  static inline stint::bootstrap seen;
  static inline stint::group_settings seen_in_split;

  recording_host(const stint::bootstrap& setup, const stint::cpu& where) : host{setup, where} {
    seen = {.splits = setup.splits, .settings = setup.settings};
  }
  explicit recording_host(host made) : host{std::move(made)} {}

  recording_host split(int color, int key, const stint::group_settings& settings = {}) {
    seen_in_split = settings;
    return recording_host{host::split(color, key)};
  }
};

}  // namespace

TEST_SUITE_BEGIN("groups");

TEST_CASE("a group over several axes is in rank order, and has one name") {
  const stint::mesh ranks{17, 24, {{"pipeline", 2}, {"data"}, {"context", 2}, {"tensor", 2}}};
  const auto group = group_over(ranks, {"tensor", "data"});
  CHECK(group.name == "data+tensor");
  CHECK(group.place == stint::position{3, 6});
  CHECK(group.color == 2);
  CHECK_FAILS(config_error, "the axis 'data' twice", group_over(ranks, {"data", "data"}));
  CHECK_FAILS(config_error, "at least one axis", group_over(ranks, {}));
  CHECK_FAILS(config_error, "no axis 'expert'", group_over(ranks, {"data", "expert"}));
  CHECK_FAILS(config_error, "'tensor+data': its name is 'data+tensor'",
              plan_groups(ranks, {{"tensor+data", {}}}));
}

TEST_CASE("a group of chosen ranks needs a name of its own, and each rank once") {
  const stint::mesh ranks{1, 4};
  CHECK(group_of(ranks, "tied", {3, 1}).place == stint::position{1, 2});
  CHECK(group_of(ranks, "tied", {0, 3}).place == stint::position{0, 1});
  for (const auto* name : {"", "world", "data", "a+b"})
    CHECK_FAILS(config_error, "cannot name a group", group_of(ranks, name, {1}));
  CHECK_FAILS(config_error, "has rank 1, which is repeated", group_of(ranks, "tied", {1, 1}));
  CHECK_FAILS(config_error, "has rank 4", group_of(ranks, "tied", {1, 4}));
}

TEST_CASE("settings reach the backend, and give an axis that spans the world its own group") {
  const test::scratch_dir dir;
  stint::options setup;
  setup.run_dir = dir.path();
  setup.axes = {{"data"}, {"tensor", 1}};
  setup.groups = {{"world", {.traffic_class = 3}}, {"data", {.max_ctas = 4}}};
  stint::job<recording_host> job{setup};
  auto gen = job.join().value();
  const auto& seen = recording_host::seen;
  CHECK(seen.settings == setup.groups["world"]);
  REQUIRE(seen.splits.size() == 1);
  CHECK(seen.splits[0].settings == setup.groups["data"]);
  CHECK(&gen.group("data") != &gen.world());
  CHECK(&gen.group("tensor") == &gen.world());
  gen.group("own", {0}, {.high_priority = true});
  CHECK(recording_host::seen_in_split.high_priority);
  CHECK_FAILS(config_error, "no axis ''", gen.group(""));
}

TEST_CASE("a new group lasts for its generation, and a commit waits for it and meets its failure") {
  const test::scratch_dir dir;
  stint::options setup;
  setup.run_dir = dir.path();
  stint::job<stint::host> job{setup};
  stint::state state;
  stint::cpu::stream stream;
  stint::cpu::stream side;
  const std::array<float, 1> in{7};
  std::array<float, 1> out{};
  auto gen = job.join().value();
  gen.restore(state);
  auto& own = gen.group("own", {0});
  CHECK(&gen.group("own", {0}) == &own);
  CHECK(&gen.group("own") == &own);
  CHECK_FAILS(config_error, "has other ranks in this generation", gen.group("own", {}));
  side.enqueue([] { std::this_thread::sleep_for(stint::seconds{0.1}); });
  own.all_gather(in, out, side);
  gen.commit(stream, [&] { CHECK(out == in); });
  own.abort();
  CHECK_THROWS_AS(gen.commit(stream, [] {}), stint::regroup);
}
