#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/mesh.hpp>
#include <stint/core/state.hpp>
#include <stint/data/detail/data_cursor.hpp>

namespace stint {

/// Gives each rank its sample indices, in an order that depends on the seed alone and never on the
/// ranks. Each pass is a new shuffle with every sample exactly once. One thread uses it at a time.
class sampler {
 public:
  sampler(std::uint64_t samples, std::uint64_t seed) : samples_{samples}, seed_{seed} {
    if (samples == 0) throw config_error{"a sampler needs at least one sample"};
  }

  /// Makes the cursor part of `whole`, so that it is saved, and rolled back when a step fails.
  /// A resume with another seed or number of samples is then refused.
  void add_to(state& whole, const std::string& name = "sampler.cursor") {
    add_to(whole, name, {{"samples", std::to_string(samples_)}});
  }

  /// This rank's share of the next global batch. Shares may differ in size and may be empty, so
  /// divide the loss by `batch`, not by the share.
  std::vector<std::uint64_t> next(std::int64_t batch, position rank) {
    if (batch < 0) throw config_error{"a batch cannot have " + std::to_string(batch) + " samples"};
    std::vector<std::uint64_t> indices;
    const auto share = rank.share_of(batch);
    for (auto i = share.begin; i < share.end; ++i) {
      indices.push_back(sample_at(cursor_.position_after(i)));
    }
    cursor_.advance(batch);
    return indices;
  }

  /// The number of samples consumed so far, over all ranks, or skipped after a rollback.
  std::int64_t cursor() const { return cursor_.count(); }

 private:
  friend class data_loader;

  /// `order` describes what the indices stand for.
  void add_to(state& whole, const std::string& name, fingerprint order) {
    order["seed"] = std::to_string(seed_);
    cursor_.add_to(whole, name, std::move(order));
  }

  /// The SplitMix64 finaliser.
  static std::uint64_t mix(std::uint64_t x) {
    x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27U)) * 0x94d049bb133111eb;
    return x ^ (x >> 31U);
  }

  /// A Feistel network permutes the next power of four; walking its cycles stays in range.
  std::uint64_t sample_at(std::int64_t ordinal) const {
    const auto pass = static_cast<std::uint64_t>(ordinal) / samples_;
    const auto key = mix(mix(seed_ + 1) + pass);
    const auto half_bits = (static_cast<unsigned>(std::bit_width(samples_)) + 1) / 2;
    const auto mask = (std::uint64_t{1} << half_bits) - 1;
    auto index = static_cast<std::uint64_t>(ordinal) % samples_;
    do {
      for (std::uint64_t round = 0; round < 6; ++round) {
        const auto low = index & mask;
        index = (low << half_bits) | (((index >> half_bits) ^ mix(mix(key + round) ^ low)) & mask);
      }
    } while (index >= samples_);
    return index;
  }

  std::uint64_t samples_;
  std::uint64_t seed_;
  detail::data_cursor cursor_;
};

}  // namespace stint
