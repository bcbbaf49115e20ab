#include "harness.hpp"

TEST_SUITE_BEGIN("control_group");

TEST_CASE("each agreement gives all ranks the same typed result") {
  stint::testing::in_memory_group::run(5, [](stint::control_group& ranks) {
    const int rank = ranks.rank();
    CHECK(ranks.any("one", rank == 3));
    CHECK_FALSE(ranks.any("none", false));
    CHECK(ranks.all("each", true));
    CHECK_FALSE(ranks.all("most", rank != 3));
    CHECK(ranks.sum("signed", 1 - rank) == -5);
    CHECK(ranks.max("numbers", 255 + rank) == 259);
    CHECK(ranks.broadcast("text", "from " + std::to_string(rank)) == "from 0");
    CHECK(ranks.gather("halves", rank / 2.0) == std::vector{0.0, 0.5, 1.0, 1.5, 2.0});
    CHECK(ranks.distinct("parity", rank % 2).size() == 2);
    const auto groups = ranks.by_value("parity", std::pair{rank % 2 == 0, std::string{"x"}});
    CHECK(groups.at(0).value.first);
    CHECK(groups.at(0).ranks == std::vector{0, 2, 4});
    CHECK(groups.at(1).ranks == std::vector{1, 3});
  });
}

TEST_CASE("the coordinator alone collects the values, and each rank is scattered its own") {
  stint::testing::in_memory_group::run(4, [](stint::control_group& ranks) {
    const auto all = ranks.collect("squares", ranks.rank() * ranks.rank());
    CHECK(all == (ranks.is_coordinator() ? std::vector{0, 1, 4, 9} : std::vector<int>{}));
    CHECK(ranks.scatter("squares again", all) == ranks.rank() * ranks.rank());
    CHECK(ranks.scatter("flags", ranks.collect("odd", ranks.rank() % 2 == 1)) == ranks.rank() % 2);
    CHECK_FAILS(stint::config_error, "scatters 2 values as 'few'; give one for each of the 4 ranks",
                ranks.scatter("few", std::vector{1, 2}));
  });
}

TEST_CASE("ranks in different agreements are all told so") {
  stint::testing::in_memory_group::run(3, [](stint::control_group& ranks) {
    CHECK_FAILS(stint::config_error, "rank 0 agrees on 'a save' where rank 2 agrees on 'a stop'",
                ranks.any(ranks.rank() == 2 ? "a stop" : "a save", true));
  });
}

TEST_CASE("an agreement with a rank that has gone throws regroup") {
  stint::testing::in_memory_group::run(3, [](stint::control_group& ranks) {
    ranks.barrier("all are here");
    if (ranks.rank() > 0) CHECK_THROWS_AS(ranks.barrier("one is not"), stint::regroup);
  });
}

TEST_CASE("a list keeps the hooks' order, and refuses a name that is double or unknown") {
  const auto names_in = [](const stint::component_list& list) {
    std::string names;
    for (const auto& each : list.factories()) names += each.name + " ";
    return names;
  };
  const auto all = test::both(stint::components::metrics({}), stint::components::watchdog({}));
  CHECK(names_in(all) == "watchdog metrics ");
  CHECK(names_in(all.without("watchdog")) == "metrics ");
  CHECK_FAILS(stint::config_error, "no component 'helth' to leave out, only: watchdog, metrics",
              static_cast<void>(all.without("helth")));
  CHECK_FAILS(stint::config_error, "only one component called 'watchdog'", test::both(all, all));
}

TEST_SUITE_END();
