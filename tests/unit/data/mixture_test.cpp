#include <cmath>
#include <random>
#include <set>

#include "token_files.hpp"

using namespace test::data;
using stint::mixture;

namespace {

/// Three sources of 10, 100 and 30 samples, the last in two files. A token's thousands are its
/// source.
struct sources : folder {
  sources() {
    put("a.bin", packed(counting(0, 11), 2));
    put("b.bin", packed(counting(1000, 101), 2));
    put("c1.bin", packed(counting(2000, 11), 2));
    put("c2.bin", packed(counting(2100, 21), 2));
  }

  token_dataset all() const {
    return {store(),
            {"a.bin", "b.bin", "c?.bin"},
            {.context = 1, .format = stint::token_format::uint16}};
  }
};

tokens from_source(const tokens& all, int source) {
  tokens found;
  std::ranges::copy_if(all, std::back_inserter(found),
                       [&](auto each) { return each / 1000 == source; });
  return found;
}

const mixture two_phases{{0, {2, 1, 0}}, {90, {1, 0, 3}}};

}  // namespace

TEST_SUITE_BEGIN("mixture");

TEST_CASE("sources come by their weights, and each in whole passes through a change of weights") {
  const sources dir;
  data_loader loader{dir.all(), mixture{{0, {1, 2, 0}}, {75, {1, 2, 3}}}, 1};
  const auto first = loader.next(75, {0, 1});
  CHECK(from_source(first.inputs, 0).size() == 25);
  CHECK(from_source(first.inputs, 2).empty());
  for (std::size_t row = 0; row < 75; ++row)
    CHECK(int(first.sources[row]) == first.inputs[row] / 1000);

  auto all = first.inputs;
  std::ranges::copy(loader.next(450, {0, 1}).inputs, std::back_inserter(all));
  for (const auto& [source, samples, passes] : {std::array{0, 10, 10}, {1, 100, 2}, {2, 30, 7}}) {
    const auto own = from_source(all, source);
    REQUIRE(std::ssize(own) >= samples * passes);
    for (auto pass = own.begin(); pass < own.begin() + std::ptrdiff_t{samples} * passes;
         pass += samples)
      CHECK(std::ssize(std::set(pass, pass + samples)) == samples);
  }
}

TEST_CASE("each of 1,000 sources is within five samples of its share, at any place") {
  std::mt19937_64 random{1};
  std::vector<double> weights(1000);
  for (auto& each : weights) each = random() % 4 == 0 ? 0 : double(random() % 1024 + 1);
  weights[0] = 1024;
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  const stint::detail::apportionment shares{weights};
  std::vector<std::uint64_t> counts(weights.size());
  for (std::uint64_t place = 0; place < 50'000; ++place) {
    const auto [source, earlier] = shares.at(place);
    REQUIRE(earlier == counts[source]++);
  }
  for (std::size_t source = 0; source < weights.size(); ++source) {
    REQUIRE(shares.count(source, 50'000) == counts[source]);
    const auto places = random() >> 24U;
    const auto share = weights[source] / total * double(places);
    REQUIRE(std::abs(double(shares.count(source, places)) - share) <= (share > 0 ? 5 : 0));
  }
}

TEST_CASE("a mixture's order is the same on any ranks and through a resume") {
  const sources dir;
  data_loader alone{dir.all(), two_phases, 1};
  const auto whole = alone.next(160, {0, 1}).inputs;

  tokens joined;
  for (const auto& [batch, ranks] : {std::pair{50, 3}, {70, 8}, {40, 2}}) {
    const bool is_resumed = !joined.empty();
    for (int rank = 0; rank < ranks; ++rank) {
      data_loader loader{dir.all(), two_phases, 1};
      stint::state state;
      loader.add_to(state);
      if (is_resumed) dir.restore(state);
      std::ranges::copy(loader.next(batch, {rank, ranks}).inputs, std::back_inserter(joined));
      if (rank + 1 == ranks) dir.save(state, loader.cursor());
    }
  }
  CHECK(joined == whole);
}

TEST_CASE("a phase can be added at a resume only on purpose, and leaves the order before it") {
  const sources dir;
  data_loader before{dir.all(), mixture{two_phases[0]}, 1};
  data_loader after{dir.all(), two_phases, 1};
  stint::state saved;
  stint::state resumed;
  before.add_to(saved);
  after.add_to(resumed);
  before.next(40, {0, 1});
  dir.save(saved);
  CHECK_FAILS(config_error, "data.cursor.weights", dir.restore(resumed));
  dir.restore(resumed, {"data.cursor.weights"});
  CHECK(after.next(50, {0, 1}).inputs == before.next(50, {0, 1}).inputs);
  CHECK(from_source(after.next(8, {0, 1}).inputs, 2).size() == 6);
}

TEST_CASE("a split takes the same part of each source") {
  const sources dir;
  const auto held_out = dir.all().split(0.9, 1);
  indices all(held_out.samples());
  std::iota(all.begin(), all.end(), 0);
  CHECK(held_out.read(all).inputs ==
        tokens{9, 1090, 1091, 1092, 1093, 1094, 1095, 1096, 1097, 1098, 1099, 2117, 2118, 2119});
  CHECK(dir.all().split(0, 0.9).samples() + held_out.samples() == dir.all().samples());
  CHECK(held_out.subset({1, 3}).identity() == dir.all().subset({100, 102}).identity());
  CHECK(held_out.identity() != dir.all().subset({9, 140}).identity());
  CHECK_FAILS(config_error, "not within 0 to 1", dir.all().split(0, 99));
}

TEST_CASE("a mixture that cannot be followed is refused") {
  const sources dir;
  const auto refusal = [&](const mixture& phases, const token_dataset& data) {
    return test::message_of<config_error>([&] { const data_loader loader{data, phases, 1}; });
  };
  for (const auto& [phases, cause] : std::vector<std::pair<mixture, const char*>>{
           {{}, "must begin at sample 0"},
           {{two_phases[1]}, "must begin at sample 0"},
           {{two_phases[0], two_phases[0]}, "at rising samples"},
           {{{0, {1, 1}}}, "has 2 weights, but the data set has 3 keys"},
           {{{0, {0, 0, 0}}}, "no weight above 0"},
           {{{0, {1, -1, 1}}}, "source 1 a weight that is negative"},
           {{{0, {1, 1, std::nan("")}}}, "source 2 a weight that is negative or not finite"}}) {
    CHECK(refusal(phases, dir.all()).c_str() == doctest::Contains{cause});
  }
  CHECK(refusal(two_phases, dir.all().subset({10, 20})).c_str() ==
        doctest::Contains{"has no sample"});
}

TEST_SUITE_END();
