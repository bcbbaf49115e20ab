#pragma once

#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "common/backend.hpp"

/// A model that learns the sum of all the samples that were dealt, which a lost, repeated or
/// garbled step would change.
class sample_sum {
 public:
  explicit sample_sum(const device_type& device)
      : stream{device}, gradient{device, 1}, total_{device, 1} {
    total_.write(stream, [](auto total) { total[0] = 0; });
    stream.synchronize();
    state.add("total", total_.view());
    sampler_.add_to(state);
  }

  void backward(const stint::mesh& ranks) {
    const auto mine = sum_of(sampler_.next(batch, ranks.along("data")));
    gradient.write(stream, [&](auto only) { only[0] = mine; });
  }

  void update() {
    total_.edit(stream, [&](auto total) { total[0] += gradient.read(stream)[0]; });
  }

  void check(std::int64_t step) {
    if (total_.read(stream)[0] == sum_of(stint::sampler{samples, 1}.next(batch * step, {}))) return;
    throw stint::config_error{"the total is wrong at step " + std::to_string(step)};
  }

  /// How long to pretend to compute.
  static stint::seconds step_time() {
    return stint::seconds{0.002} *
           stint::environment::of_process().number<int>("SLOWDOWN").value_or(1);
  }

  stream_type stream;
  device_array<std::uint64_t> gradient;
  stint::state state;

 private:
  static constexpr std::int64_t batch = 10;
  static constexpr std::uint64_t samples = 1'000'003;

  static std::uint64_t sum_of(const std::vector<std::uint64_t>& dealt) {
    return std::accumulate(dealt.begin(), dealt.end(), std::uint64_t{});
  }

  device_array<std::uint64_t> total_;
  stint::sampler sampler_{samples, 1};
};
