#include <stint/comm/detail/nccl/resize_plan.hpp>

#include "support.hpp"

TEST_SUITE_BEGIN("resize_plan");

TEST_CASE("a communicator is derived only from one parent, with its ranks in order") {
  using stint::detail::parent_offer;
  using way = stint::detail::resize_plan::way;
  const auto plan = [](std::vector<parent_offer> offers) {
    for (auto& each : offers) each = parent_offer::from(each.text());
    return stint::detail::plan_resize(offers);
  };
  CHECK(plan({{7, 5, 1}, {7, 5, 2}}).excluded == std::vector{0, 2, 4});
  CHECK(plan({{7, 3, 0}, {7, 3, 1}}).by == way::shrink);
  CHECK(plan({{7, 3, 2}, {7, 3, 0}}).by == way::create);
  CHECK(plan({{7, 3, 0}, {6, 3, 0}}).by == way::create);
  CHECK(plan({{7, 3, 0}, {}}).by == way::create);
  CHECK(plan({{7, 2, 0}, {7, 2, 0}}).by == way::create);

  const parent_offer newcomer{.can_grow = true};
  const parent_offer stays{7, 2, 0, true};
  CHECK(plan({stays, stays, newcomer}).by == way::grow);
  CHECK(plan({stays, stays, {}}).by == way::create);
  CHECK(plan({stays, newcomer, {7, 2, -1, true}}).by == way::create);
  CHECK(plan({{7, 2, 1, true}, {7, 2, -1, true}, newcomer}).by == way::create);
}

TEST_SUITE_END();
