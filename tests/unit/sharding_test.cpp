// The rules that say which rank has which piece, and what is planned from them.
#include <deque>
#include <random>

#include <stint/checkpoint/detail/format/stored_rules.hpp>
#include <stint/checkpoint/detail/sharding/coverage.hpp>
#include <stint/checkpoint/detail/sharding/local_shards.hpp>
#include <stint/elastic/detail/recovery/broadcast_load.hpp>

#include "support.hpp"

using namespace stint::detail;
using stint::box;
using stint::dims;

namespace {

using layout_rule = std::function<stint::layout(const stint::mesh&)>;

/// The states of all ranks, each with the same two tensors but without their memory.
struct described_job {
  described_job(int size, const std::vector<stint::axis>& axes, const layout_rule& layout_of) {
    for (int rank = 0; rank < size; ++rank) {
      const stint::mesh place{rank, size, axes};
      const auto where = layout_of(place);
      auto& state = states.emplace_back();
      for (const auto* name : {"a", "b"})
        state.add(name, {memory.data(), count_of(where), stint::dtype::u8}, where);
      all.merge(shards.emplace_back(addresses_of(blocks_of(rank)), place).map);
    }
  }

  static std::size_t count_of(const stint::layout& where) {
    auto count = volume(where.shape);
    if (const auto* part = std::get_if<box>(&where.region)) count = volume(part->extents);
    const auto* range = where.slice ? &*where.slice : std::get_if<stint::flat_range>(&where.region);
    return static_cast<std::size_t>(range != nullptr ? range->end - range->begin : count);
  }

  const std::vector<block>& blocks_of(int rank) {
    return state_access::of(states[std::size_t(rank)]).blocks;
  }

  /// Checks the map against the states, for the pieces that overlap `wanted`.
  void check_pieces_in(const box& wanted) {
    std::multiset<std::tuple<int, dims, dims>> expected;
    std::multiset<std::tuple<int, dims, dims>> found;
    for (int rank = 0; rank < std::ssize(states); ++rank) {
      for (const auto& each : blocks_of(rank)) {
        if (each.name == "a" && overlap(each.region, wanted))
          expected.emplace(rank, each.region.offsets, each.region.extents);
      }
    }
    all.for_each_piece(all.groups.begin()->first, wanted, [&](const box& part, int rank) {
      found.emplace(rank, part.offsets, part.extents);
    });
    REQUIRE(found == expected);
  }

  std::vector<std::byte> memory = std::vector<std::byte>(1 << 20);
  std::deque<stint::state> states;
  std::deque<local_shards> shards;
  shard_map all;
};

const dims shape{1000, 48};

box cut(box part, std::size_t dimension, stint::flat_range range) {
  part.offsets[dimension] += range.begin;
  part.extents[dimension] = range.end - range.begin;
  return part;
}

box share(const box& part, std::size_t dimension, stint::position place) {
  return cut(part, dimension, place.share_of(part.extents[dimension]));
}

/// As `torch.chunk` divides: the last ranks may get less, or nothing.
stint::flat_range chunk(std::int64_t total, stint::position place) {
  const auto each = (total + place.count - 1) / place.count;
  return {std::min(total, place.index * each), std::min(total, (place.index + 1) * each)};
}

const std::vector<std::string> both_axes{"data", "tensor"};

const std::map<std::string, layout_rule> regular_layouts{
    {"replicated", [](auto&) { return stint::layout{shape}; }},
    {"even rows",
     [](auto& at) {
       return stint::layout{shape, share(whole_box(shape), 0, at.along("data")), {"data"}};
     }},
    {"rows in chunks",
     [](auto& at) {
       return stint::layout{
           shape, cut(whole_box(shape), 0, chunk(1000, at.along("data"))), {"data"}};
     }},
    {"rows over both axes",
     [](auto& at) {
       return stint::layout{shape, share(whole_box(shape), 0, {at.rank(), at.size()}), both_axes};
     }},
    {"rows of columns",
     [](auto& at) {
       const auto columns = share(whole_box(shape), 1, at.along("tensor"));
       return stint::layout{shape, share(columns, 0, at.along("data")), both_axes};
     }},
    {"rows of rows",
     [](auto& at) {
       const auto rows = share(whole_box(shape), 0, at.along("tensor"));
       return stint::layout{shape, share(rows, 0, at.along("data")), both_axes};
     }},
    {"a flat range",
     [](auto& at) { return stint::layout{shape, at.along("data").share_of(48'000), {"data"}}; }},
    {"a flat range of columns", [](auto& at) {
       const auto columns = share(whole_box(shape), 1, at.along("tensor"));
       return stint::layout{shape, columns, both_axes, at.along("data").share_of(12'000)};
     }}};

const std::vector<stint::axis> four_wide{{"data"}, {"tensor", 4}};

shard_map map_of(const std::vector<box>& parts, const dims& whole) {
  shard_map map{{{1, tensor_group::of(stint::dtype::u8, whole, {"w"})}}};
  for (int rank = 0; const auto& each : parts)
    map.rules[{1, each.offsets, each.extents}].merge(range_set::of(rank++));
  return map;
}

/// Checks one round of handovers, and adds the bands that it fills.
void pass_on(const std::deque<broadcast_load>& plans, std::int64_t reach,
             std::set<const block*>& filled) {
  const auto before = filled;
  std::map<const block*, int> takers;
  for (const auto& plan : plans) {
    for (const auto& each : plan.handovers) {
      if (each.reach != reach) continue;
      const auto& mine = plan.bands[each.set];
      const auto& theirs = plans[std::size_t(each.donor)].bands.at(each.set);
      const auto* origin = theirs.blocks[each.position];
      REQUIRE((mine.id() == theirs.id() && before.contains(origin)));
      REQUIRE(filled.insert(mine.blocks[each.position]).second);
      REQUIRE(++takers[origin] < broadcast_load::fan_out);
    }
  }
}

}  // namespace

TEST_SUITE_BEGIN("sharding");

TEST_CASE("a regular layout takes a few rules at any size, which give every rank's piece") {
  std::mt19937 random{1};
  for (const auto& [name, layout_of] : regular_layouts) {
    for (const int size : {4, 28, 4 * 173}) {
      CAPTURE(name);
      CAPTURE(size);
      described_job job{size, four_wide, layout_of};
      std::size_t edges = 0;
      for (const auto& [rule, places] : job.all.rules) edges += places.edges.size();
      CHECK(job.all.groups.size() == 1);
      CHECK(job.all.rules.size() <= 12);
      CHECK(edges <= 32);
      require_possible(job.all, size);
      job.check_pieces_in(whole_box(shape));
      for (int i = 0; i < 20; ++i) {
        const auto rows = share(whole_box(shape), 0, {int(random() % 300), 300});
        job.check_pieces_in(share(rows, 1, {int(random() % 5), 5}));
      }
    }
  }
}

TEST_CASE("an irregular layout is listed") {
  described_job job{40, {{"data"}}, [](const stint::mesh& at) {
                      const std::int64_t place = 39 - at.rank();
                      const stint::flat_range rows{place * place / 2,
                                                   (place + 1) * (place + 1) / 2};
                      return stint::layout{{800, 3}, cut(whole_box({800, 3}), 0, rows), {"data"}};
                    }};
  require_possible(job.all, 40);
  require_exact_cover(job.all);
  job.check_pieces_in({{0, 0}, {800, 3}});
  job.check_pieces_in({{99, 1}, {200, 1}});
}

TEST_CASE("only pieces that tile a tensor cover it") {
  const box top{{0, 0}, {2, 4}};
  const box left{{2, 0}, {2, 2}};
  const box right{{2, 2}, {2, 2}};
  require_exact_cover(map_of({top, left, right}, {4, 4}));
  require_exact_cover(map_of({{}}, {}));
  CHECK_FAILS(state_error, "no rank holds part of 'w'",
              require_exact_cover(map_of({top, left}, {4, 4})));
  // As many elements as the tensor has, but not the right ones.
  CHECK_FAILS(state_error, "'w'", require_exact_cover(map_of({top, left, left}, {4, 4})));
  CHECK_FAILS(state_error, "overlap", require_exact_cover(map_of({top, top, left, right}, {4, 4})));
  CHECK_FAILS(state_error, "overlap", require_exact_cover(map_of({{}, {}}, {})));
}

TEST_CASE("a stored rule that leaves its tensor, or names a rank that there was not, is damage") {
  const auto check = [](const shard_rule& rule, std::vector<int> places) {
    auto map = map_of({}, {8});
    map.rules[rule] = {std::move(places)};
    return test::message_of<stint::damage_error>([&] { require_possible(map, 4); });
  };
  const std::string impossible = "its entry for tensor 'w' is impossible";
  CHECK(check({1, {0}, {2}, {1, 4}}, {0, 4}) == "nothing was thrown");
  CHECK(check({1, {1}, {2}, {1, 4}}, {0, 4}) == impossible);
  CHECK(check({1, {0}, {2}, {1, 4}}, {0, 5}) == impossible);
  CHECK(check({1, {0}, {2}, {1, 4}}, {2, 1}) == impossible);
  CHECK(check({1, {0}, {0}, {1, 4}}, {0, 4}) == impossible);
  CHECK(check({1, {0}, {2}, {0, 4}}, {0, 4}) == impossible);
  CHECK(check({1, {0}, {2}, {1, 4}, 1}, {0, 4}) == impossible);
  CHECK(check({1, {0}, {INT64_MAX}, {1, 4}}, {0, 4}) == impossible);
  CHECK(check({1, {0}, {8}, {1, 4}, 0, {0, 3}}, {0, 4}) == impossible);
  CHECK(check({2, {0}, {2}, {1, 4}}, {0, 4}) == "it has a rule for no tensor");
}

TEST_CASE("each band is read once, and reaches all of its holders from ranks that have it") {
  for (const int size : {2, 18, 140}) {
    for (const std::size_t band_bytes : {3000U, 1U << 20U}) {
      CAPTURE(size);
      described_job job{size, {{"data"}, {"tensor", 2}}, [](const stint::mesh& at) {
                          return stint::layout{
                              shape, share(whole_box(shape), 1, at.along("tensor")), {"tensor"}};
                        }};
      std::deque<broadcast_load> plans;
      std::set<const block*> filled;
      std::size_t bytes_read = 0;
      for (int rank = 0; const auto& mine : job.shards) {
        plans.emplace_back(mine, job.all, rank++, band_bytes);
        CHECK(plans.back().longest_ring == size / 2);
        for (const auto* band : plans.back().to_read) {
          filled.insert(band);
          bytes_read += band->bytes();
        }
      }
      CHECK(bytes_read == 2 * 48'000);
      for (std::int64_t reach = 1; reach < size; reach *= broadcast_load::fan_out) {
        pass_on(plans, reach, filled);
      }
      std::size_t bytes_filled = 0;
      for (const auto* band : filled) bytes_filled += band->bytes();
      CHECK(bytes_filled == std::size_t(size) * 48'000);
    }
  }
}

TEST_CASE(
    "a tensor that is removed and added again holds nothing, and the others keep their step") {
  std::array<std::array<int, 1>, 4> memory{};
  stint::state state;
  auto& contents = state_access::of(state);
  for (std::size_t i = 0; i < 3; ++i) state.add(std::to_string(i), memory.at(i));
  contents.confirm({1, 1}, 1);
  const auto before = contents.blocks.revision();
  state.remove("0");
  state.add("0", memory[3]);
  state.remove("1");
  std::string names;
  for (const auto& each : contents.blocks) names += each.name;
  CHECK(names == "20");
  CHECK(contents.blocks.held().size() == 1);
  CHECK(contents.blocks.revision() != before);
}

TEST_CASE("a state refuses a name or a tensor past its limits") {
  stint::state state;
  CHECK_FAILS(stint::config_error, "limit of 16 MiB",
              state.add(std::string(17 << 20, 'a'), stint::view{}));
  auto& names = state_access::of(state).names;
  while (names.size() < stint::state::max_tensors) names.insert(std::to_string(names.size()));
  CHECK_FAILS(stint::config_error, "limit of 500000 tensors", state.add("one more", stint::view{}));
}

TEST_SUITE_END();
