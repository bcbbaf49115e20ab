#pragma once

#include <algorithm>
#include <functional>
#include <iterator>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/format/names.hpp>
#include <stint/checkpoint/detail/load/loader.hpp>
#include <stint/checkpoint/detail/policy/history.hpp>
#include <stint/elastic/detail/recovery/broadcast_load.hpp>
#include <stint/elastic/detail/recovery/relay.hpp>
#include <stint/elastic/detail/recovery/shard_metadata.hpp>
#include <stint/elastic/detail/snapshot/loader.hpp>
#include <stint/elastic/restored.hpp>

namespace stint::detail {

/// Brings every member of a generation to the newest state that can still be pieced together.
///
/// Nothing is written before every rank has a plan, and nothing counts as held before every rank
/// has carried it out.
class recovery {
 public:
  struct means {
    state_transfer* donations;
    const shared_memory_pool* memory;  ///< Null if there are no snapshots.
    const generation_records* records;
    load_context storage;
    /// Without it, all state goes through the host and the donation service.
    direct_fetch between_devices;
    /// Collective. Gives missing processes time to come back, and throws `regroup` if any does.
    /// `has_part` says whether a part of a snapshot shows that they have something to bring.
    std::function<void(bool has_part)> await_replacements;
    /// Collective. Throws if the run must not start from its initial values.
    std::function<void()> before_starting_afresh;
    version newest_save;  ///< That this process has taken part in.
  };

  recovery(assembly& members, state_contents& whole, means with)
      : members_{&members},
        place_{members.place()},
        whole_{&whole},
        donations_{with.donations},
        memory_{with.memory},
        records_{with.records},
        storage_{std::move(with.storage)},
        between_devices_{std::move(with.between_devices)},
        await_replacements_{std::move(with.await_replacements)},
        before_starting_afresh_{std::move(with.before_starting_afresh)},
        newest_save_{with.newest_save} {}

  /// These two are for after `run`.
  const std::vector<shard_metadata>& all_metadata() const { return all_metadata_; }

  bool is_anything_split() const {
    return std::ranges::any_of(all_metadata_, [](const shard_metadata& each) {
      return !std::ranges::all_of(each.entries, &offered_piece::replicated);
    });
  }

  restored_from run(const std::function<void()>& initialise) {
    storage_.device->synchronize();
    whole_->note_starting_small_values();
    if (whole_->confirmed_in < place_.self.since) {
      for (auto& each : whole_->blocks) each.held = false;
      whole_->confirmed_in = 0;
    }
    donations_->offer(place_.generation, whole_->blocks);
    const scope_exit withdraw{[&] { donations_->withdraw(); }};
    all_metadata_ = metadata_in(agree(pack(metadata_of(*whole_))));
    donations_->refuse_replicas_before(place_.generation);

    const auto [source, at] = choose_and_fetch(initialise);
    whole_->confirm(at, place_.generation);
    whole_->recall_small_values();
    donations_->promise_to_lend();
    return source;
  }

 private:
  vote_set agree(std::string answer) const { return members_->agree(std::move(answer)); }

  /// The coordinator asks the stores for all.
  bool coordinator_finds(const std::function<bool()>& question) const {
    bool found = false;
    try {
      found = place_.is_coordinator() && question();
    } catch (const storage_error& problem) {
      throw regroup{problem.what()};
    }
    return agree(found ? "yes" : "").answers.contains("yes");
  }

  std::pair<restored_from, version> choose_and_fetch(const std::function<void()>& initialise) {
    const auto& newest = *std::ranges::max_element(all_metadata_, {}, &shard_metadata::at);
    require_same_replicated_tensors(newest);
    require_same_data_order(newest, *whole_);
    const auto is_whole = [&](const shard_metadata& each) { return each.is_whole_at(newest.at); };
    const bool is_live = newest.at != shard_metadata::nothing;
    if (is_live && std::ranges::all_of(all_metadata_, is_whole))
      return {restored_from::own_memory, newest.at};
    members_->members();
    if (is_live && heal(newest.at)) return {restored_from::peers, newest.at};
    if (const auto at = load_snapshot()) return {restored_from::snapshot, fork_from(*at)};
    if (const auto at = heal_with_spares()) return {restored_from::peers, fork_from(*at)};
    if (const auto at = load_checkpoint(initialise))
      return {restored_from::checkpoint, fork_from(*at)};
    before_starting_afresh_();
    if (place_.generation > 1) fork_from({});
    start_afresh(initialise);
    return {restored_from::initial_values, {place_.generation, 0}};
  }

  /// Whatever lies beyond `start` in some memory or folder must never come back.
  version fork_from(version start) const {
    coordinator_finds([&] {
      records_->record_fork(place_.generation, start);
      return true;
    });
    return start;
  }

  bool is_abandoned(version at) const {
    return storage_.past->abandons(at) ||
           coordinator_finds([&] { return records_->is_abandoned(at); });
  }

  bool has_checkpoint(const std::function<bool(version)>& suits) const {
    return coordinator_finds([&] {
      try {
        return std::ranges::any_of(begun_checkpoints(storage_.run), [&](version saved) {
          return suits(saved) && !storage_.past->abandons(saved) &&
                 is_complete(storage_.run, saved) && !records_->is_abandoned(saved);
        });
      } catch (const storage_error&) {
        return false;
      }
    });
  }

  /// A member that has been there ever since knows of all later saves, so the store may be down.
  bool is_worth_loading(version at) const {
    if (is_abandoned(at)) return false;
    const auto* none_later = place_.self.since <= at.generation ? "none later" : "";
    const auto known = agree(newest_save_ > at ? "later" : none_later).answers;
    return (known.contains("none later") && !known.contains("later")) ||
           !has_checkpoint([&](version saved) { return saved > at; });
  }

  /// A survivor without partners in its domain gets no rank, but may be the last to hold a piece.
  std::optional<version> heal_with_spares() {
    std::vector<spare_metadata> spares;
    for (const auto& each : place_.spares) try {
        const auto text = donations_->metadata_of(each.rpc_endpoint(), place_.stop);
        if (!text.empty()) spares.push_back({each.rpc_endpoint(), unpack<shard_metadata>(text)});
      } catch (const regroup&) {  // NOLINT(bugprone-empty-catch): a spare's loss is no fault.
      }
    const auto text = agree(spares.empty() ? "" : pack(spares)).distinct().back();
    if (text.empty()) return std::nullopt;
    spares = unpack<decltype(spares)>(text);
    std::set<version, std::greater<>> versions;
    for (const auto& each : spares) versions.insert(each.held.at);
    versions.erase(shard_metadata::nothing);
    for (const auto at : versions) {
      if (is_worth_loading(at) && heal(at, spares)) return at;
    }
    return std::nullopt;
  }

  std::optional<version> load_snapshot() {
    if (memory_ == nullptr) return std::nullopt;
    snapshot_loader loader{*members_, *donations_, *memory_, *whole_, storage_};
    const auto loaded = loader.load_newest([&](version at) { return is_worth_loading(at); });
    if (loaded) return loaded;
    // The rest may be in memory whose only processes have died and are starting again.
    const auto partial = loader.newest_incomplete();
    const bool has_part =
        partial && partial->step > 0 && !is_abandoned(*partial) &&
        !has_checkpoint([&](version saved) { return saved.step >= partial->step; });
    // So may all of it, unless the run has only just begun or been rolled back.
    if (has_part || place_.generation > storage_.past->last_generation() + 1)
      await_replacements_(has_part);
    return std::nullopt;
  }

  /// A stranger must fail alone, before its gaps send everybody back to a checkpoint.
  void require_same_replicated_tensors(const shard_metadata& reference) const {
    std::set<std::string> mine;
    std::set<std::string> theirs;
    metadata_of(*whole_).add_names_to(mine, true);
    reference.add_names_to(theirs, true);
    std::vector<std::string> different;
    std::ranges::set_symmetric_difference(mine, theirs, std::back_inserter(different));
    if (different.empty()) return;
    throw config_error{"this rank and rank " + std::to_string(reference.ranks.front()) +
                       " do not both have " + name_some(different)};
  }

  source source_at(const endpoint& donor, const piece& part, std::size_t index,
                   bool is_beside = false) const {
    return {&part, [this, donor, index, is_beside](auto chunk, auto into) {
              const auto generation = place_.generation;
              if (is_beside &&
                  donations_->copy_block(donor, generation, index, chunk, into, place_.stop))
                return;
              donations_->fetch_block(donor, generation, index, chunk, into, place_.stop);
            }};
  }

  source source_at(int rank, const piece& part, std::size_t index) const {
    const auto& donor = members_->member(rank);
    const auto& self = members_->self();
    // A small piece is not worth the risk of a second question.
    const bool is_beside = donor.host == self.host && part.bytes() >= 64 << 10 &&
                           donor.mark.pid_namespace == self.mark.pid_namespace;
    auto found = source_at(donor.rpc_endpoint(), part, index, is_beside);
    found.donor = rank == place_.rank() ? -1 : rank;
    found.index = index;
    return found;
  }

  /// Those on this host if there are any.
  std::vector<int> nearest(const std::vector<int>& ranks) const {
    const auto host_of = [&](int rank) { return members_->member(rank).host; };
    std::vector<int> local;
    std::ranges::copy_if(ranks, std::back_inserter(local),
                         [&](int rank) { return host_of(rank) == host_of(place_.rank()); });
    return local.empty() ? ranks : local;
  }

  void fetch(restore_plan& plan, const std::vector<block>& offered) const {
    if (between_devices_) {
      between_devices_(plan.take_direct_runs(*storage_.device), offered,
                       [this](std::string answer) { return agree(std::move(answer)); });
    }
    plan.execute(storage_.device);
  }

  bool heal(version at, const std::vector<spare_metadata>& spares = {}) {
    source_index sources;
    for (const auto& owner : all_metadata_) {
      if (owner.at != at) continue;
      const auto donors = nearest(owner.ranks);
      for (std::size_t i = 0; i < owner.entries.size(); ++i) {
        if (!owner.entries[i].held) continue;
        // One link between devices is as fast as many, and each takes long to open.
        const auto turn = static_cast<std::size_t>(place_.rank()) + (between_devices_ ? 0 : i);
        const int donor = donors[turn % donors.size()];
        sources.emplace(owner.entries[i].name, source_at(donor, owner.entries[i], i));
      }
    }
    for (const auto& [where, owner] : spares) {
      for (std::size_t i = 0; owner.at == at && i < owner.entries.size(); ++i) {
        const auto& part = owner.entries[i];
        if (part.held) sources.emplace(part.name, source_at(where, part, i));
      }
    }
    auto wanted = addresses_of(whole_->blocks);
    std::erase_if(wanted, [&](const block* each) { return each->held && whole_->at == at; });
    restore_plan plan{wanted, sources, "the running job"};
    if (agree(plan.gaps().empty() ? "covered" : "gap").answers.contains("gap")) return false;

    if (whole_->at != at) whole_->invalidate();
    whole_->initial = whole_->initial && wanted.empty();
    fetch(plan, whole_->blocks);
    agree("healed");
    return true;
  }

  std::optional<version> load_checkpoint(const std::function<void()>& initialise) {
    std::set<std::string> names;
    for (const auto& each : all_metadata_) each.add_names_to(names, false);
    auto context = storage_;
    context.exchange = [this](const std::string& mine) { return agree(mine).distinct(); };
    context.known_names = &names;
    context.is_abandoned = [this](version at) { return is_abandoned(at); };
    context.initialise = [&] { set_initial_values(initialise); };
    const broadcast_load division{whole_->blocks, all_metadata_, place_.rank()};
    context.share = division.to_read();
    donations_->offer(place_.generation, division.bands());
    const scope_exit withdraw{[&] { donations_->withdraw(); }};
    const auto loaded = load_newest(*whole_, context);
    if (loaded) pass_around(division);
    return loaded;
  }

  void pass_around(const broadcast_load& division) const {
    for (std::int64_t reach = 1; reach < place_.size; reach *= broadcast_load::fan_out) {
      source_index sources;
      std::vector<const block*> wanted;
      for (const auto& [band, donor, index] : division.to_fetch(reach)) {
        sources.emplace(band->name, source_at(donor, *band, index));
        wanted.push_back(band);
      }
      restore_plan plan{wanted, sources, "another rank's state"};
      fetch(plan, division.bands());
      agree("passed on");
    }
  }

  void set_initial_values(const std::function<void()>& initialise) {
    if (!whole_->initial && !initialise) {
      throw error{
          "part of the state is lost and is in no checkpoint yet; to start again without "
          "a new process, pass restore a function that sets the initial values"};
    }
    whole_->invalidate();
    whole_->rewind_small_values();
    if (initialise) initialise();
    whole_->initial = true;
    whole_->remember_small_values();
  }

  /// Every element comes from the lowest rank that has it, which therefore never writes to it.
  void start_afresh(const std::function<void()>& initialise) {
    set_initial_values(initialise);
    source_index sources;
    for (const auto& owner : all_metadata_) {
      const int donor = owner.ranks.front();
      for (std::size_t i = 0; i < owner.entries.size(); ++i) {
        const auto& part = owner.entries[i];
        sources.emplace(part.name,
                        donor == place_.rank() ? source{&part, {}} : source_at(donor, part, i));
      }
    }
    restore_plan plan{addresses_of(whole_->blocks), sources, "another rank's state"};
    donations_->offer(place_.generation, whole_->blocks);
    agree("initialised");
    fetch(plan, whole_->blocks);
    agree("equalised");
  }

  assembly* members_;
  generation_view place_;
  state_contents* whole_;
  state_transfer* donations_;
  const shared_memory_pool* memory_;
  const generation_records* records_;
  load_context storage_;
  direct_fetch between_devices_;
  std::function<void(bool)> await_replacements_;
  std::function<void()> before_starting_afresh_;
  version newest_save_;
  std::vector<shard_metadata> all_metadata_;
};

}  // namespace stint::detail
