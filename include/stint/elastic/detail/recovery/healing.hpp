#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/recovery/donors.hpp>
#include <stint/elastic/detail/recovery/restore_attempt.hpp>

namespace stint::detail {

/// One rank's part in bringing all ranks to a version that they hold between them: what it offers,
/// and its plan for what it lacks. The offer lasts as long as this object.
class healing {
 public:
  /// Collective. The map `with_spares` has an index of `spares` in place of a rank.
  healing(restore_attempt& restore, state_transfer& transfer, version at, shard_map with_spares,
          std::vector<endpoint> spares)
      : rank_{restore.gen.view.rank()},
        with_spares_{std::move(with_spares)},
        spares_{std::move(spares)},
        shards_{restore.exchange("the held shards", held_at(at, restore.state))},
        offer_{transfer.offer(restore.gen.number(), shards_.mine->sets)},
        neighbours_{restore.gen.ranks_on_this_host()},
        wanted_{restore.missing_at(at)},
        peers_{restore.gen, transfer, restore.between_devices} {}

  healing(const healing&) = delete;
  healing& operator=(const healing&) = delete;
  ~healing() = default;

  bool is_needed() const { return !wanted_.empty(); }
  bool is_possible() const { return plan_.gaps().empty(); }

  /// Collective. It queues the copies between devices.
  void begin() {
    peers_.look_up();
    peers_.begin_fetch(plan_);
  }

  /// Returns once this rank has all that it lacked.
  void finish() { peers_.finish_fetch(plan_); }

 private:
  static wanted_blocks held_at(version at, const state_contents& whole) {
    return whole.at == at ? addresses_of(whole.blocks.held()) : wanted_blocks{};
  }

  /// One on this host if there is any. Ranks that need the same piece take it from different ones.
  int choose_among(const std::vector<int>& holders) const {
    std::vector<int> near;
    std::ranges::copy_if(neighbours_, std::back_inserter(near),
                         [&](int rank) { return std::ranges::binary_search(holders, rank); });
    const auto& choice = near.empty() ? holders : near;
    return choice[hash_of(bytes_of(pack(rank_))) % choice.size()];
  }

  int rank_;
  shard_map with_spares_;
  std::vector<endpoint> spares_;
  exchanged_shards shards_;
  registration offer_;
  std::vector<int> neighbours_;
  wanted_blocks wanted_;
  donors peers_;
  shard_locator members_{shards_.all, [this](source_set& set, const std::vector<int>& holders) {
                           peers_.take_from(choose_among(holders), set);
                         }};
  shard_locator others_{with_spares_, [this](source_set& set, const std::vector<int>& holders) {
                          peers_.take_from_spare(holders[0], spares_.at(std::size_t(holders[0])),
                                                 set);
                        }};
  restore_plan plan_{wanted_,
                     [this](const auto& name, const piece& part, std::vector<source>& found) {
                       members_.find(name, part, found);
                       if (!spares_.empty()) others_.find(name, part, found);
                     },
                     "the running job"};
};

}  // namespace stint::detail
