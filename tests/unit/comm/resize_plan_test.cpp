#include <stint/comm/detail/nccl/group_history.hpp>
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

TEST_CASE("a group is kept only if all its ranks offer it, and no message is left in it") {
  using stint::detail::group_history;
  const stint::planned_split plan{"pair", 3, {0, 2}};
  const auto is_kept = [&](const group_history& one, const group_history& other, int color = 3) {
    const auto theirs = other.offer_for({"pair", color, {1, 2}});
    return stint::detail::group_offers{{one.offer_for(plan), theirs, ""}}.agree_with(one, plan);
  };
  group_history one{"pair", {0, 2}, 77};
  group_history other{"pair", {1, 2}, 77};
  CHECK(is_kept(one, other));
  CHECK_FALSE(is_kept(one, other, 4));
  CHECK_FALSE(is_kept(one, {"pair", {1, 2}, 78}));
  CHECK_FALSE(other.fits(plan));

  std::array<float, 4> data{};
  const stint::operation broadcast{{stint::call_kind::broadcast, data, data}};
  one.note(broadcast);
  CHECK_FALSE(is_kept(one, other));
  other.note(broadcast);
  CHECK(is_kept(one, other));

  stint::operation send{{stint::call_kind::send_receive}};
  auto receive = send;
  send.sends.push_back({data, 1});
  receive.receives.push_back({data, 0});
  one.note(send);
  CHECK_FALSE(is_kept(one, other));
  other.note(receive);
  CHECK(is_kept(one, other));
}

TEST_SUITE_END();
