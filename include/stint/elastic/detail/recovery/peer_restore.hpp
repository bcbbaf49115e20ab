#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include <stint/elastic/detail/recovery/broadcast_load.hpp>
#include <stint/elastic/detail/recovery/restore_attempt.hpp>
#include <stint/elastic/detail/recovery/state_transfer.hpp>

namespace stint::detail {

/// The parts of one restore in which ranks copy state from each other. All calls are collective.
class peer_restore {
 public:
  peer_restore(restore_attempt& restore, state_transfer& transfer)
      : restore_{&restore}, gen_{&restore.gen}, state_{&restore.state}, transfer_{&transfer} {}

  /// Gives every rank the newest step, if the ranks hold all of it between them.
  std::optional<version> heal() const {
    const auto at = restore_->newest().at;
    return at != shard_metadata::nothing && heal_to(at, {}) ? std::optional{at} : std::nullopt;
  }

  /// A survivor without partners in its domain gets no rank, but may be the last to hold a piece.
  std::optional<version> heal_with_spares() const {
    std::vector<spare_metadata> spares;
    for (const auto& each : gen_->view.spares) try {
        const auto text = transfer_->metadata_of_spare(each.rpc_endpoint(), gen_->view.stop);
        if (!text.empty()) spares.push_back({each.rpc_endpoint(), unpack<shard_metadata>(text)});
      } catch (const regroup&) {  // NOLINT(bugprone-empty-catch): a spare's loss is no fault.
      }
    spares = gen_->ranks().broadcast("the spares' shards", spares);
    std::set<version, std::greater<>> versions;
    for (const auto& each : spares) versions.insert(each.held.at);
    versions.erase(shard_metadata::nothing);
    for (const auto at : versions) {
      if (restore_->is_worth_loading(at) && heal_to(at, spares)) return at;
    }
    return std::nullopt;
  }

  /// Each rank reads a part of what several want, and they pass the parts around.
  std::optional<version> load_shared(load_context context) const {
    gen_->members();
    const broadcast_load division{state_->blocks, restore_->metadata, rank()};
    context.share = division.to_read();
    const auto offer = transfer_->offer(gen_->number(), division.bands());
    const auto loaded = load_newest(*state_, context);
    for (std::int64_t reach = 1; loaded && reach < gen_->view.size;
         reach *= broadcast_load::fan_out) {
      source_index sources;
      std::vector<const block*> wanted;
      for (const auto& [band, donor, index] : division.to_fetch(reach)) {
        sources.emplace(band->name, source_at(donor, *band, index));
        wanted.push_back(band);
      }
      restore_plan plan{wanted, sources, "another rank's state"};
      fetch(plan, division.bands());
    }
    return loaded;
  }

  /// Every element comes from the lowest rank that has it, which therefore never writes to it.
  void equalise() const {
    gen_->members();
    source_index sources;
    for (const auto& owner : restore_->metadata) {
      const int donor = owner.ranks.front();
      for (std::size_t i = 0; i < owner.entries.size(); ++i) {
        const auto& part = owner.entries[i];
        sources.emplace(part.name, donor == rank() ? source{&part, {}} : source_at(donor, part, i));
      }
    }
    restore_plan plan{addresses_of(state_->blocks), sources, "another rank's state"};
    const auto offer = transfer_->offer(gen_->number(), state_->blocks);
    gen_->ranks().barrier("the initial values");
    fetch(plan, state_->blocks);
  }

 private:
  int rank() const { return gen_->view.rank(); }

  bool heal_to(version at, const std::vector<spare_metadata>& spares) const {
    gen_->members();
    source_index sources;
    for (const auto& owner : restore_->metadata) {
      if (owner.at != at) continue;
      const auto donors = nearest(owner.ranks);
      for (std::size_t i = 0; i < owner.entries.size(); ++i) {
        if (!owner.entries[i].held) continue;
        // One link between devices is as fast as many, and each takes long to open.
        const auto turn = static_cast<std::size_t>(rank()) + (restore_->between_devices ? 0 : i);
        const int donor = donors[turn % donors.size()];
        sources.emplace(owner.entries[i].name, source_at(donor, owner.entries[i], i));
      }
    }
    for (const auto& [where, owner] : spares) {
      for (std::size_t i = 0; owner.at == at && i < owner.entries.size(); ++i) {
        const auto& part = owner.entries[i];
        if (part.held) sources.emplace(part.name, source_at(where, false, part, i));
      }
    }
    const auto wanted = restore_->missing_at(at);
    restore_plan plan{wanted, sources, "the running job"};
    if (!gen_->ranks().all("the peers cover the state", plan.gaps().empty())) return false;

    if (state_->at != at) state_->invalidate();
    state_->initial = state_->initial && wanted.empty();
    fetch(plan, state_->blocks);
    return true;
  }

  /// Those on this host if there are any.
  std::vector<int> nearest(const std::vector<int>& ranks) const {
    std::vector<int> local;
    std::ranges::copy_if(ranks, std::back_inserter(local),
                         [&](int other) { return gen_->member(other).host == gen_->self.host; });
    return local.empty() ? ranks : local;
  }

  source source_at(const endpoint& donor, bool is_on_this_machine, const piece& part,
                   std::size_t index) const {
    return {&part, [this, donor, is_on_this_machine, index](std::size_t chunk, auto into) {
              transfer_->fetch(donor, is_on_this_machine, {gen_->number(), index, chunk}, into,
                               gen_->view.stop);
            }};
  }

  source source_at(int donor_rank, const piece& part, std::size_t index) const {
    const auto& donor = gen_->member(donor_rank);
    // A small piece is not worth the risk of a second request.
    const bool is_near = donor.host == gen_->self.host && part.bytes() >= 64 << 10 &&
                         donor.mark.pid_namespace == gen_->self.mark.pid_namespace;
    auto found = source_at(donor.rpc_endpoint(), is_near, part, index);
    found.donor = donor_rank == rank() ? -1 : donor_rank;
    found.index = index;
    return found;
  }

  /// It returns once all ranks have what they wanted, so that no donor goes on too early.
  void fetch(restore_plan& plan, const std::vector<block>& offered) const {
    auto& device = *restore_->job.device;
    if (restore_->between_devices) {
      restore_->between_devices(plan.take_direct_runs(device), offered, gen_->ranks());
    }
    plan.execute(&device);
    gen_->ranks().barrier("a transfer of state");
  }

  restore_attempt* restore_;
  generation_state* gen_;
  state_contents* state_;
  state_transfer* transfer_;
};

}  // namespace stint::detail
