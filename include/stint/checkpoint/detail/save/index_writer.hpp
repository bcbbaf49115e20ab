#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/manifest.hpp>
#include <stint/checkpoint/detail/save/shard_plan.hpp>

namespace stint::detail {

/// Makes the index of each image of one plan. All that grows with the tensors, but for the
/// checksums, is encoded once, by the thread that first asks.
class index_writer {
 public:
  /// `fingerprints` has those of the job and of its data.
  index_writer(std::shared_ptr<const shard_plan> plan, manifest fingerprints)
      : plan_{std::move(plan)}, described_{std::move(fingerprints)} {}

  std::string encode(version at, std::vector<std::uint64_t> checksums) {
    if (last_.description.empty()) {
      described_.shards.groups = plan_->shards.groups;
      last_ = {at, plan_->writer, plan_->shards.rules, plan_->files,
               to_line(description_of(described_))};
    }
    last_.at = at;
    last_.checksums = std::move(checksums);
    return encode_index(last_);
  }

  // These are there after `encode`.
  const shard_index& last() const { return last_; }
  const manifest& described() const { return described_; }

 private:
  std::shared_ptr<const shard_plan> plan_;
  manifest described_;
  shard_index last_;
};

}  // namespace stint::detail
