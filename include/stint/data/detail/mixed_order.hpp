#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/core/half.hpp>
#include <stint/data/detail/shuffle.hpp>
#include <stint/data/options.hpp>

namespace stint::detail {

/// Deals an endless row of places to weighted sources, as evenly as whole numbers allow, and
/// without an index. It halves the list of sources again and again. Of the first n places that come
/// to two halves, the lower one gets its share of n, rounded.
class apportionment {
 public:
  struct draw {
    std::size_t source;
    std::uint64_t earlier;  ///< How many places that source has had before.
  };

  explicit apportionment(const std::vector<double>& weights) {
    const double largest = std::ranges::max(weights);
    for (const double each : weights) {
      const auto units = static_cast<std::uint64_t>(std::ceil(each / largest * 0x1p40));
      sums_.push_back(sums_.back() + units);
    }
  }

  draw at(std::uint64_t place) const {
    std::size_t begin = 0;
    for (std::size_t end = sums_.size() - 1; end - begin > 1;) {
      const auto before = lower_share(place, begin, end);
      const bool is_lower = lower_share(place + 1, begin, end) > before;
      place = is_lower ? before : place - before;
      (is_lower ? end : begin) = middle(begin, end);
    }
    return {begin, place};
  }

  /// How many of the first `places` go to a source.
  std::uint64_t count(std::size_t source, std::uint64_t places) const {
    for (std::size_t begin = 0, end = sums_.size() - 1; end - begin > 1 && places > 0;) {
      const auto lower = lower_share(places, begin, end);
      const bool is_lower = source < middle(begin, end);
      places = is_lower ? lower : places - lower;
      (is_lower ? end : begin) = middle(begin, end);
    }
    return places;
  }

  const std::vector<std::uint64_t>& sums() const { return sums_; }

 private:
  static std::size_t middle(std::size_t begin, std::size_t end) { return (begin + end) / 2; }

  std::uint64_t lower_share(std::uint64_t places, std::size_t begin, std::size_t end) const {
    const auto lower = sums_[middle(begin, end)] - sums_[begin];
    const auto both = sums_[end] - sums_[begin];
    return static_cast<std::uint64_t>((__uint128_t{places} * lower + both / 2) / both);
  }

  std::vector<std::uint64_t> sums_{0};  ///< Of the weights before each source, in whole units.
};

/// The order of a mixture's samples. Each source goes through its own `shuffle` at its own pace,
/// and keeps its place there when the weights change. A saved cursor is a place in this order too.
class mixed_order {
 public:
  /// `first_samples` has the number of each source's first sample, and then the total.
  mixed_order(std::vector<std::uint64_t> first_samples, const mixture& phases, std::uint64_t seed)
      : first_samples_{std::move(first_samples)}, seed_{seed} {
    if (phases.empty() || phases[0].from_sample != 0)
      throw config_error{"a mixture's first phase must begin at sample 0"};
    std::vector<std::uint64_t> drawn(sources());
    for (const auto& [from_sample, weights] : phases) {
      const auto begin = static_cast<std::uint64_t>(from_sample);
      if (!phases_.empty()) {
        const auto& last = phases_.back();
        if (from_sample < 0 || begin <= last.begin)
          throw config_error{"a mixture's phases must begin at rising samples"};
        for (std::size_t i = 0; i < sources(); ++i)
          drawn[i] += last.shares.count(i, begin - last.begin);
      }
      check(weights, "the mixture from sample " + std::to_string(begin));
      phases_.push_back({begin, apportionment{weights}, drawn});
    }
  }

  std::uint64_t operator()(std::uint64_t place) const {
    const auto& now = *std::prev(std::ranges::upper_bound(phases_, place, {}, &phase::begin));
    const auto [source, earlier] = now.shares.at(place - now.begin);
    const shuffle within{samples_of(source), mixed_bits(seed_) + source};
    return first_samples_[source] + within(now.drawn_before[source] + earlier);
  }

  /// It differs for other phases or weights, and for other bounds between the sources.
  std::string identity() const {
    std::uint64_t hash = 0;
    const auto add = [&](std::uint64_t value) { hash = mixed_bits(hash + 1) ^ value; };
    std::ranges::for_each(first_samples_, add);
    for (const auto& each : phases_) {
      add(each.begin);
      std::ranges::for_each(each.shares.sums(), add);
    }
    return std::to_string(phases_.size()) + " phases with hash " + std::to_string(mixed_bits(hash));
  }

 private:
  static constexpr std::size_t most_sources = 1'000'000;

  struct phase {
    std::uint64_t begin;
    apportionment shares;
    std::vector<std::uint64_t> drawn_before;  ///< From each source.
  };

  std::size_t sources() const { return first_samples_.size() - 1; }
  std::uint64_t samples_of(std::size_t source) const {
    return first_samples_[source + 1] - first_samples_[source];
  }

  void check(const std::vector<double>& weights, const std::string& name) const {
    if (sources() > most_sources)
      throw config_error{"a mixture can have at most a million sources"};
    if (weights.size() != sources()) {
      throw config_error{name + " has " + std::to_string(weights.size()) +
                         " weights, but the data set has " + std::to_string(sources()) +
                         " keys; give one for each"};
    }
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const auto refuse = [&](const char* why) {
        throw config_error{name + " gives source " + std::to_string(i) + " a weight" + why};
      };
      if (!is_finite_double(weights[i]) || weights[i] < 0)
        refuse(" that is negative or not finite");
      if (weights[i] > 0 && samples_of(i) == 0) refuse(", but that source has no sample");
    }
    if (std::ranges::max(weights) == 0) throw config_error{name + " has no weight above 0"};
  }

  std::vector<std::uint64_t> first_samples_;
  std::uint64_t seed_;
  std::vector<phase> phases_;
};

}  // namespace stint::detail
