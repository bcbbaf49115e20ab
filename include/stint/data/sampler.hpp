#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/mesh.hpp>
#include <stint/core/state.hpp>
#include <stint/data/detail/data_cursor.hpp>
#include <stint/data/detail/shuffle.hpp>

namespace stint {

/// Gives each rank its sample indices, in an order that depends on the seed alone and never on the
/// ranks. Each pass is a new shuffle with every sample exactly once. One thread uses it at a time.
class sampler {
 public:
  sampler(std::uint64_t samples, std::uint64_t seed)
      : samples_{samples}, seed_{seed}, sample_at_{detail::shuffle{samples, seed}} {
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
      indices.push_back(sample_at_(static_cast<std::uint64_t>(cursor_.position_after(i))));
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

  std::uint64_t samples_;
  std::uint64_t seed_;
  std::function<std::uint64_t(std::uint64_t place)> sample_at_;
  detail::data_cursor cursor_;
};

}  // namespace stint
