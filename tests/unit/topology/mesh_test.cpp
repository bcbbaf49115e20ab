// Meshes that share axes.
#include <stint/checkpoint/detail/save/write_share.hpp>
#include <stint/checkpoint/detail/sharding/local_shards.hpp>
#include <stint/topology/traffic.hpp>

#include "support.hpp"

using stint::config_error;

namespace {

using axes = std::vector<stint::axis>;

const axes dense{{"pipeline", 2}, {"data"}, {"tensor", 2}};
const axes experts{{"pipeline", 2}, {"expert_data"}, {"expert", 3}};

}  // namespace

TEST_SUITE_BEGIN("mesh");

TEST_CASE("a shared axis is listed once, and belongs to both meshes") {
  const stint::mesh ranks{17, 24, dense, {experts}};
  CHECK(ranks.axes().size() == 5);
  CHECK(ranks.along("pipeline") == stint::position{1, 2});
  CHECK(ranks.along("expert_data") == stint::position{1, 4});
  CHECK(ranks.across_others({"pipeline"}) == stint::position{5, 12});
  CHECK(ranks.across_others({"pipeline", "tensor"}) == stint::position{2, 6});
  CHECK(ranks.across_others({"pipeline", "expert"}) == stint::position{1, 4});
  CHECK(ranks.across_others({"expert"}) == stint::position{5, 8});
  CHECK(ranks.across_others({"pipeline", "expert", "expert_data"}) == stint::position{0, 1});
  CHECK_FAILS(config_error, "'tensor', 'expert' are of different meshes",
              ranks.across_others({"tensor", "expert"}));
  CHECK_FAILS(config_error, "no axis 'context'", ranks.across_others({"pipeline", "context"}));

  const std::vector<stint::topology::slot> slots(24);
  const stint::topology::traffic_model model{slots, {dense, {experts}}, 24};
  CHECK(model.axes().size() == 5);
  CHECK(model.axes()[3].stride == 3);
}

TEST_CASE("a shared axis is accepted exactly if it groups the same ranks at every world size") {
  std::vector<axes> meshes;
  for (const int shared : {stint::axis::elastic, 1, 2, 4}) {
    for (const int other : {1, 2, 4}) {
      axes mesh{{"a", other}, {"b", shared == stint::axis::elastic ? 2 : 0}, {"shared", shared}};
      do {
        meshes.push_back(mesh);
      } while (std::ranges::next_permutation(mesh, {}, &stint::axis::name).found);
    }
  }
  const auto groups_of = [](const axes& mesh) {
    std::vector<int> places;
    for (const int size : {16, 32, 48}) {
      for (int rank = 0; rank < size; ++rank) {
        const stint::mesh ranks{rank, size, mesh};
        places.insert(places.end(),
                      {ranks.along("shared").index, ranks.across_others({"shared"}).index});
      }
    }
    return places;
  };
  std::vector<std::vector<int>> groups(meshes.size());
  std::ranges::transform(meshes, groups.begin(), groups_of);
  for (std::size_t one = 0; one < meshes.size(); ++one) {
    for (std::size_t other = 0; other < meshes.size(); ++other) {
      auto overlay = meshes[other];
      for (auto& each : overlay) each.name += each.name == "shared" ? "" : "2";
      const auto said =
          test::message_of<config_error>([&] { stint::mesh{0, 16, meshes[one], {overlay}}; });
      CHECK(said.starts_with(groups[one] == groups[other] ? "nothing was thrown"
                                                          : "two meshes have an axis 'shared'"));
    }
  }
}

TEST_CASE("in a world that cannot change its size, a shared axis need only agree at that size") {
  const stint::mesh ranks{5, 8, dense, {{{"pipeline", 2}, {"expert", 4}}}};
  CHECK(ranks.across_others({"pipeline", "expert"}).count == 1);
}

TEST_CASE("an overlay that mixes a pipeline's stages is refused") {
  const auto check = [](const axes& overlay) {
    stint::detail::require_stages_apart(12, dense, {overlay});
  };
  check(experts);
  check({{"alias", 2}, {"expert_data"}, {"expert", 3}});
  const auto* refusal = "the overlay with 'expert' mixes the stages of 'pipeline'";
  CHECK_FAILS(config_error, refusal, check({{"expert_data"}, {"expert", 3}}));
  CHECK_FAILS(config_error, refusal, check({{"expert_data"}, {"alias", 2}, {"expert", 3}}));
  // Right with 12 ranks, and wrong with 24.
  CHECK_FAILS(config_error, refusal, check({{"expert_data"}, {"alias", 2}, {"expert", 6}}));
}

TEST_CASE("a tensor that is split over a shared axis is written once, and needs few rules") {
  for (const auto& [size, is_sharded] :
       {std::pair{24, false}, {24, true}, {96, false}, {96, true}}) {
    stint::detail::shard_map all;
    std::int64_t written = 0;
    for (int rank = 0; rank < size; ++rank) {
      const stint::mesh ranks{rank, size, dense, {experts}};
      stint::layout where{.shape = {48}, .split_over = {"pipeline", "expert"}};
      auto holder = ranks.along("expert");
      if (is_sharded) {
        where.split_over.emplace_back("expert_data");
        holder = ranks.across_others({"pipeline"});
      }
      where.region = holder.share_of(48);
      std::vector<float> mine(static_cast<std::size_t>(48 / holder.count));
      stint::state state;
      state.add("stage" + std::to_string(ranks.along("pipeline").index), mine, where);
      const auto& blocks = stint::detail::state_access::of(state).blocks.all();
      const stint::detail::write_share share{blocks, ranks, {}};
      for (const auto* each : share.blocks()) written += each->region.extents[0];
      all.merge(stint::detail::local_shards{stint::detail::addresses_of(blocks), ranks}.map);
    }
    CHECK(written == 2 * 48);
    CHECK(all.rules.size() <= 3);
  }
}
