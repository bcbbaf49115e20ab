#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/restore_plan.hpp>
#include <stint/checkpoint/detail/load/upgrade.hpp>
#include <stint/checkpoint/detail/save/completion.hpp>
#include <stint/elastic/detail/recovery/restore_attempt.hpp>
#include <stint/elastic/detail/snapshot/inventory.hpp>
#include <stint/elastic/detail/snapshot/slot_reader.hpp>

namespace stint::detail {

/// Restores a generation from the newest snapshot of which every rank's share is somewhere in
/// memory, with a member or with a spare. All calls are collective.
class snapshot_loader {
 public:
  snapshot_loader(restore_attempt& restore, snapshot_transport& transport,
                  const shared_memory_pool& pool)
      : restore_{&restore}, gen_{&restore.gen}, transport_{&transport}, pool_{&pool} {}

  /// Each turn rules out a version or a damaged copy, so it cannot loop.
  std::optional<version> load_newest() {
    copies_ = take_inventory(*gen_, *transport_, *pool_);
    while (const auto newest = newest_left()) {
      const auto [at, is_complete] = *newest;
      if (!is_complete && !newest_incomplete_) newest_incomplete_ = at;
      if (!is_complete || !restore_->is_worth_loading(at)) {
        copies_.erase(at);
      } else if (try_to_load(at)) {
        return at;
      }
    }
    return std::nullopt;
  }

  std::optional<version> newest_incomplete() const { return newest_incomplete_; }

 private:
  /// With whether it is complete.
  std::optional<std::pair<version, bool>> newest_left() const {
    std::optional<std::pair<version, bool>> newest;
    if (!copies_.empty())
      newest = {copies_.rbegin()->first, copies_.rbegin()->second.is_complete()};
    return gen_->ranks().broadcast("the newest snapshot", newest);
  }

  slot_bytes bytes_in(const snapshot_copy& copy) const {
    return [this, copy](std::uint64_t offset, std::span<std::byte> into) {
      if (copy.memory == gen_->self.memory) return pool_->read(copy.label.slot, offset, into);
      transport_->read(copy.keeper, copy.label.slot, offset, into, gen_->view.stop);
    };
  }

  /// Whether no rank found damage in `action`, which reads those copies. Any in which a rank did
  /// are ruled out.
  bool is_sound(version at, const std::vector<snapshot_copy>& copies,
                const std::function<void()>& action) {
    std::optional<snapshot_copy> mine;
    try {
      action();
    } catch (const damaged_slot& found) {
      mine =
          *std::ranges::find(copies, found.owner, [](const auto& each) { return each.label.rank; });
    }
    bool sound = true;
    for (const auto& damaged : gen_->ranks().distinct("damaged snapshots", mine)) {
      if (!damaged) continue;
      sound = false;
      if (gen_->view.is_coordinator()) rule_out(at, *damaged);
    }
    return sound;
  }

  void rule_out(version at, const snapshot_copy& damaged) {
    const int owner = damaged.label.rank;
    auto& set = copies_[at];
    std::erase_if(set[owner], [&](const auto& each) { return each.name() == damaged.name(); });
    if (set[owner].empty()) set.erase(owner);
    if (set.empty()) copies_.erase(at);
    const auto cause = fmt::format(
        "the copy of rank {}'s snapshot on {} does not match its checksum", owner, damaged.host);
    gen_->announce(
        {"damage", at.generation, {{"step", at.step}, {"tier", "snapshot"}, {"cause", cause}}});
  }

  /// The fingerprints and the rules of a snapshot. Each share's index is read by the rank that has
  /// reported it. Nothing if one is damaged.
  std::optional<manifest> describe(version at) {
    auto& ranks = gen_->ranks();
    std::vector<std::vector<snapshot_copy>> by_reporter(gen_->members().size());
    if (gen_->view.is_coordinator()) {
      for (const auto& [owner, copies] : copies_.at(at))
        by_reporter[std::size_t(copies[0].reporter)].push_back(copies[0]);
    }
    const auto mine = ranks.scatter("the snapshots to describe", by_reporter);
    manifest found;
    const bool is_readable = is_sound(at, mine, [&] {
      std::set<std::uint64_t> descriptions;
      for (const auto& copy : mine) {
        auto index = read_slot_index(copy.label, bytes_in(copy));
        read_description_once(index, "a snapshot", descriptions, found);
        found.shards.merge({{}, std::move(index.rules)});
      }
    });
    if (!is_readable) return std::nullopt;
    found.shards =
        merge_maps(ranks, "the snapshot's shards", found.shards, restore_->own_shards()->map);
    std::tie(found.identity, found.data_order) =
        ranks.max("the snapshot's fingerprint", std::pair{found.identity, found.data_order});
    return found;
  }

  /// Only a checkpoint is upgraded, so a change that is allowed still rules a snapshot out.
  bool is_of_this_job(const manifest& found) const {
    const auto& job = restore_->job;
    if (found.identity != job.rules.fingerprint) {
      const auto other = forbidden_differences(found.identity, job.rules.fingerprint, job.allowed);
      if (other.empty()) return false;
      throw config_error{"the snapshots of this run belong to another job: " + other};
    }
    require_same_data(found, "the newest snapshot", restore_->state, job.allowed);
    return changes_of_order(found, restore_->state).empty();
  }

  /// For each of those ranks, the copy of its share to read: the one in this host's memory, if any.
  std::vector<snapshot_copy> locate(version at, const std::vector<int>& owners) const {
    const auto& members = gen_->members();
    return ask_coordinator(
        gen_->ranks(), "the snapshot's copies", owners,
        [&](const std::vector<int>& asked, std::size_t rank) {
          std::vector<snapshot_copy> chosen;
          for (const int owner : asked) {
            const auto& copies = copies_.at(at).at(owner);
            const auto local =
                std::ranges::find(copies, members[rank].memory, &snapshot_copy::memory);
            chosen.push_back(local != copies.end() ? *local : copies[rank % copies.size()]);
          }
          return chosen;
        });
  }

  bool try_to_load(version at) {
    const auto found = describe(at);
    if (!found) return false;
    if (!is_of_this_job(*found)) {
      copies_.erase(at);
      return false;
    }

    std::map<int, slot_reader> readers;
    shard_locator locator{found->shards, [&](source_set& set, const std::vector<int>& owners) {
                            set.holder = owners[0];
                            set.reader =
                                &readers.try_emplace(set.holder, found->shards).first->second;
                          }};
    const auto wanted = restore_->missing_at(at);
    const bool is_covered = restore_plan{wanted, locator.finder(), "the snapshots"}.gaps().empty();
    if (!gen_->ranks().all("the snapshots cover the state", is_covered)) {
      copies_.erase(at);
      return false;
    }

    auto& whole = restore_->state;
    if (whole.at != at) whole.invalidate();
    whole.initial = false;
    bool is_loaded = false;
    restore_->read_once(wanted, [&](const wanted_blocks& share) {
      const restore_plan plan{share, locator.finder(), "the snapshots"};
      const auto copies = locate(at, plan.holders());
      for (const auto& each : copies) readers.at(each.label.rank).open(each.label, bytes_in(each));
      return is_loaded = is_sound(at, copies, [&] { plan.execute(restore_->job.device.get()); });
    });
    return is_loaded;
  }

  restore_attempt* restore_;
  generation_state* gen_;
  snapshot_transport* transport_;
  const shared_memory_pool* pool_;
  snapshot_inventory copies_;  ///< On the coordinator.
  std::optional<version> newest_incomplete_;
};

}  // namespace stint::detail
