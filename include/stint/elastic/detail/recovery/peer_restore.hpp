#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <unordered_map>
#include <utility>
#include <vector>

#include <stint/elastic/detail/recovery/broadcast_load.hpp>
#include <stint/elastic/detail/recovery/healing.hpp>
#include <stint/elastic/detail/recovery/restore_attempt.hpp>

namespace stint::detail {

/// The parts of one restore in which ranks copy state from each other. All calls are collective.
class peer_restore {
 public:
  /// A healing that outlasts the restore is left in `lasting`.
  peer_restore(restore_attempt& restore, state_transfer& transfer,
               std::shared_ptr<healing>& lasting)
      : restore_{&restore},
        gen_{&restore.gen},
        state_{&restore.state},
        transfer_{&transfer},
        lasting_{&lasting} {}

  /// Gives every rank the newest step, if the ranks hold all of it between them.
  std::optional<version> heal() const {
    const auto at = restore_->newest_held();
    return at != state_summary::nothing && heal_to(at, {}, {}) ? std::optional{at} : std::nullopt;
  }

  /// A survivor without partners in its domain gets no rank, but may be the last to hold a piece.
  std::optional<version> heal_with_spares() const {
    std::vector<endpoint> spares;
    std::map<version, shard_map> held;  // With a spare's number in place of a rank.
    for (const auto& each : gen_->view.spares) try {
        auto found = transfer_->state_of_spare(each.rpc_endpoint(), gen_->view.stop);
        if (!found) continue;
        for (auto& [rule, places] : found->second.rules) places = range_set::of(int(spares.size()));
        held[found->first].merge(std::move(found->second));
        spares.push_back(each.rpc_endpoint());
      } catch (const regroup&) {  // NOLINT(bugprone-empty-catch): a spare's loss is no fault.
      }
    std::tie(spares, held) = gen_->ranks().broadcast("the spares' shards", std::pair{spares, held});
    for (const auto& [at, shards] : std::views::reverse(held)) {
      if (restore_->is_worth_loading(at) && heal_to(at, shards, spares)) return at;
    }
    return std::nullopt;
  }

  /// A `shared_read`.
  void read_once(const wanted_blocks& wanted,
                 const std::function<bool(const wanted_blocks&)>& read) const {
    const auto shards = restore_->exchange("the wanted shards", wanted);
    read_and_pass_on(shards, read, [](const block&) { return false; });
  }

  /// Every element comes from the lowest rank that has it. That rank gives it to one reader for
  /// each ring, and does not write to it until all have theirs.
  void equalise() const {
    const auto& shards = restore_->shards();
    const auto offer = transfer_->offer(gen_->number(), shards.mine->sets);
    auto peers = make_donors();
    shard_locator lowest{shards.all, [&](source_set& set, const std::vector<int>& holders) {
                           peers.take_from(holders[0], set);
                         }};
    const auto read = [&](const wanted_blocks& share) {
      restore_plan plan{share, lowest.finder(), "another rank's state"};
      peers.look_up();
      peers.fetch(plan);
      return true;
    };
    std::vector<source> found;
    read_and_pass_on(shards, read, [&](const block& band) {
      found.clear();
      lowest.find(band.name, band, found);
      return !found.empty() && found.front().set->holder == gen_->view.rank();
    });
  }

 private:
  donors make_donors() const { return {*gen_, *transfer_, restore_->between_devices}; }

  bool heal_to(version at, const shard_map& with_spares,
               const std::vector<endpoint>& spares) const {
    const auto own = std::make_shared<healing>(*restore_, *transfer_, at, with_spares, spares);
    if (!gen_->ranks().all("the peers cover the state", own->is_possible())) return false;

    if (state_->at != at) state_->invalidate();
    state_->initial = state_->initial && !own->is_needed();
    own->begin();
    if (spares.empty() && agree_to_overlap(own->is_needed())) {
      *lasting_ = own;
      if (own->is_needed()) gen_->healing.defer([kept = own.get()] { kept->finish(); });
    } else {
      own->finish();
      gen_->ranks().barrier("a transfer of state");
    }
    return true;
  }

  bool agree_to_overlap(bool is_healed) const {
    const double given = gen_->job->rules.healing_gbit_per_s;
    const double usual = restore_->between_devices.queue || gen_->view.hosts == 1 ? 160 : 16;
    const double bytes_per_s = (given > 0 ? given : usual) * 1e9 / 8;
    return gen_->healing.agree(gen_->ranks(), gen_->job->rules, gen_->mesh(), gen_->job->batch,
                               is_healed, restore_->may_overlap,
                               seconds{static_cast<double>(state_->bytes()) / bytes_per_s});
  }

  /// No band is passed to a rank that `has_it` already.
  void read_and_pass_on(const exchanged_shards& shards,
                        const std::function<bool(const wanted_blocks&)>& read,
                        const std::function<bool(const block&)>& has_it) const {
    const broadcast_load division{*shards.mine, shards.all, gen_->view.rank()};
    const auto offer = transfer_->offer(gen_->number(), division.bands);
    const auto longest_ring = gen_->ranks().max("the ranks to a piece", division.longest_ring);
    if (!read(division.to_read) || longest_ring < 2) return;

    auto peers = make_donors();
    std::map<std::pair<std::size_t, int>, source_set> sets;
    std::unordered_map<const piece*, source> sources;
    std::map<std::int64_t, wanted_blocks> by_reach;
    for (const auto& [reach, donor, number, place] : division.handovers) {
      const auto& band = division.bands[number];
      if (has_it(*band.blocks[place])) continue;
      auto set = sets.find({number, donor});
      if (set == sets.end()) {
        const source_set offered{&shards.all.groups.at(band.group), band.region, band.id()};
        set = sets.emplace(std::pair{number, donor}, offered).first;
        peers.take_from(donor, set->second);
      }
      sources[band.blocks[place]] = {&set->second, place};
      by_reach[reach].push_back(band.blocks[place]);
    }
    peers.look_up();
    const auto find = [&](const auto& /*name*/, const piece& band, std::vector<source>& found) {
      found.push_back(sources.at(&band));
    };
    for (std::int64_t reach = 1; reach < longest_ring; reach *= broadcast_load::fan_out) {
      restore_plan plan{by_reach[reach], find, "another rank's state"};
      peers.fetch(plan);
    }
  }

  restore_attempt* restore_;
  generation_state* gen_;
  state_contents* state_;
  state_transfer* transfer_;
  std::shared_ptr<healing>* lasting_;
};

}  // namespace stint::detail
