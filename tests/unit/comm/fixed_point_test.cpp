#include <cmath>
#include <limits>
#include <random>

#include "on_hosts.hpp"

TEST_SUITE_BEGIN("fixed_point");

TEST_CASE("a fixed-point sum has the same bits however the ranks divide its terms") {
  constexpr std::int64_t terms = 11;
  constexpr std::size_t sums = 5000;
  constexpr std::size_t spoilt = 17;
  const stint::fixed_point format{terms, 1000};
  std::mt19937 random{1};
  std::vector<std::vector<float>> samples(terms, std::vector<float>(sums));
  for (auto& sample : samples) {
    for (auto& each : sample) {
      each =
          std::ldexp(std::uniform_real_distribution<float>{-1, 1}(random), 9 - int(random() % 60));
    }
  }
  samples[4][spoilt] = -2000;

  const auto sum_of = [&](stint::flat_range share) {
    std::vector<std::int64_t> total(sums);
    for (auto sample = share.begin; sample < share.end; ++sample) {
      for (std::size_t i = 0; i < sums; ++i)
        total[i] += format.encode(samples[std::size_t(sample)][i]);
    }
    return total;
  };
  const auto alone = sum_of({0, terms});
  for (std::size_t i = 0; i < sums; ++i) {
    long double expected = 0;
    for (const auto& sample : samples) expected += sample[i];
    REQUIRE(format.overflowed(alone[i]) == (i == spoilt));
    if (i == spoilt) continue;
    REQUIRE(std::abs(format.decode(alone[i]) - expected) <= terms * format.resolution());
  }
  for (const std::string hosts : {"aa", "aba", "aabb"}) {
    test::on_hosts(hosts, [&](stint::host& comm) {
      stint::cpu::stream stream;
      auto total = sum_of(stint::position{comm.rank(), comm.size()}.share_of(terms));
      comm.all_reduce(total, stream);
      comm.wait();
      CHECK(total == alone);
    });
  }
}

TEST_CASE("a fixed-point sum overflows exactly if one of its terms does") {
  using limits = std::numeric_limits<double>;
  for (const std::int64_t terms :
       {std::int64_t{1}, std::int64_t{2}, std::int64_t{12}, stint::fixed_point::most_terms}) {
    CAPTURE(terms);
    const stint::fixed_point format{terms, 3};
    for (const double edge : {4.0, -4.0}) {
      CHECK(format.decode(terms * format.encode(edge)) == static_cast<double>(terms) * edge);
      for (const double bad :
           {std::nextafter(edge, 2 * edge), edge * limits::infinity(), limits::quiet_NaN()}) {
        CHECK(std::isnan(format.decode(format.encode(bad) + (terms - 1) * format.encode(edge))));
        CHECK(format.overflowed(terms * format.encode(bad)));
      }
    }
    CHECK(format.encode(-0.6 * format.resolution()) == -1);
    CHECK(format.encode(0.4 * format.resolution()) == 0);
  }
  CHECK(stint::fixed_point{16, 1}.resolution() == 0x1p-53);
  for (const std::int64_t terms : {std::int64_t{0}, stint::fixed_point::most_terms + 1}) {
    CHECK_FAILS(stint::config_error, "terms", stint::fixed_point(terms, 1));
  }
  for (const double bound : {0.0, -1.0, limits::infinity(), limits::quiet_NaN()}) {
    CHECK_FAILS(stint::config_error, "bound", stint::fixed_point(1, bound));
  }
}

TEST_SUITE_END();
