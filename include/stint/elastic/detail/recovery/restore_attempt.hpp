#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/loader.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/checks/state_checks.hpp>
#include <stint/elastic/detail/recovery/relay.hpp>
#include <stint/elastic/detail/recovery/shard_exchange.hpp>
#include <stint/elastic/detail/recovery/state_summary.hpp>
#include <stint/metrics/event_log.hpp>

namespace stint::detail {

/// One call of `generation::restore`. It brings every rank to the newest state that can still be
/// pieced together, by trying the tiers that the components offer, in order.
///
/// All of it is collective. A tier writes nothing before every rank has a plan, and nothing counts
/// as held before every rank has carried that out.
class restore_attempt {
 public:
  enum class tier : std::uint8_t { peers, snapshot, spares, checkpoint };

  restore_attempt(generation_state& current, state_contents& target,
                  std::function<void()> initialiser, direct_fetch through_communicator)
      : gen{current},
        job{*current.job},
        state{target},
        between_devices{std::move(through_communicator)},
        initialise_{std::move(initialiser)} {}

  generation_state& gen;
  job_context& job;
  state_contents& state;
  direct_fetch between_devices;
  std::vector<std::string> markers;  ///< The run's.

  // Components fill these in before `run`.

  /// Each gives the version that it has restored, or nothing to leave the state to the next.
  std::map<tier, std::function<std::optional<version>()>> tiers;
  shared_read read_once = read_alone;
  /// Makes a new run's replicas equal. Without it they must be equal already.
  std::function<void()> equalise;
  /// How much longer hosts other than these may need to come back. Only the coordinator is asked.
  std::function<seconds(const std::set<std::string>& present)> expected_outage;
  bool undoes_corruption = false;
  /// Whether this rank lets healing go on beside the first step. A fault that keeps coming back may
  /// lie there.
  bool may_overlap = job.restarts.generations_without_step() <= 2;

  restored_from run() {
    job.timeline.share(gen.ranks());
    if (const auto step = job.timeline.last_step_before_corruption(markers);
        step && !undoes_corruption) {
      throw config_error{
          fmt::format("this run's state was corrupted after step {}; give the job the corruption "
                      "component, or use `stint rollback`",
                      *step)};
    }
    exchange_summaries();
    const auto [source, at] = restore_from_first_tier();
    if (source == restored_from::initial_values || source == restored_from::checkpoint)
      require_distinct_pieces(state, gen.mesh(), shards().all);
    state.confirm(at, gen.number());
    gen.healing.is_awaited() ? state.blocks.hold_none() : state.recall_small_values();
    if (source != restored_from::initial_values) {
      const auto* run = source == restored_from::checkpoint ? &job.stores.checkpoints : nullptr;
      job.late_changes.restore(gen.ranks(), at, run);
    }
    return source;
  }

  /// The newest version that any rank holds a piece of.
  version newest_held() const { return newest().value.at; }

  /// Collective. `blocks` are some of the state's, in its order.
  exchanged_shards exchange(const std::string& tag, const wanted_blocks& blocks) {
    auto mine = blocks.size() == state.blocks.size()
                    ? own_shards()
                    : std::make_shared<const local_shards>(blocks, gen.mesh());
    auto all = merge_maps(gen.ranks(), tag, mine->map, own_shards()->map);
    return {std::move(mine), std::move(all)};
  }

  /// All blocks of all ranks, held or not. The first call is collective.
  const exchanged_shards& shards() {
    if (!shards_) shards_ = exchange("the shards", addresses_of(state.blocks.all()));
    return *shards_;
  }

  const std::shared_ptr<const local_shards>& own_shards() {
    if (!own_shards_)
      own_shards_ = std::make_shared<local_shards>(addresses_of(state.blocks.all()), gen.mesh());
    return own_shards_;
  }

  /// The blocks that this rank needs to reach that version.
  wanted_blocks missing_at(version at) const {
    const std::span<const block> all{state.blocks.all()};
    return addresses_of(all.subspan(state.at == at ? state.blocks.held().size() : 0));
  }

  /// Whether a state in memory still counts, and no checkpoint is newer. A member that has been
  /// there ever since knows of all later saves, so the store may be down.
  bool is_worth_loading(version at) const {
    enum class knowledge : std::uint8_t { none, no_later_save, later_save };
    if (job.timeline.is_abandoned(gen.ranks(), at)) return false;
    auto mine = gen.view.self.since <= at.generation ? knowledge::no_later_save : knowledge::none;
    const auto* checkpoints = job.saves.checkpoints;
    if (checkpoints != nullptr && checkpoints->newest_save() > at) mine = knowledge::later_save;
    return gen.ranks().max("later saves", mine) == knowledge::no_later_save ||
           !job.timeline.has_checkpoint(gen.ranks(), [&](version saved) { return saved > at; });
  }

  void set_initial_values() const {
    if (!state.initial && !initialise_) {
      throw error{
          "part of the state is lost and is in no checkpoint yet; to start again without "
          "a new process, pass restore a function that sets the initial values"};
    }
    state.invalidate();
    state.rewind_small_values();
    if (initialise_) initialise_();
    state.initial = true;
    state.remember_small_values();
  }

 private:
  const summaries::value_type& newest() const {
    return *std::ranges::max_element(summaries_, {},
                                     [](const auto& each) { return each.value.at; });
  }

  void exchange_summaries() {
    job.device->synchronize();
    state.note_starting_small_values();
    if (state.confirmed_in > 0 && job.timeline.rollbacks().abandons(state.at)) state.invalidate();
    if (state.confirmed_in < gen.view.self.since) {
      state.blocks.hold_none();
      state.confirmed_in = 0;
    }
    *state.skipped_samples = job.timeline.rollbacks().skipped_in(gen.number());
    summaries_ = gen.ranks().by_value("the states", state_summary::of(state));
    gen.is_anything_split =
        std::ranges::any_of(summaries_, [](const auto& each) { return each.value.is_split; });
    require_same_replicated_tensors(gen.ranks(), summaries_, newest(), state);
    require_same_data_order(newest(), state);
  }

  std::pair<restored_from, version> restore_from_first_tier() {
    const auto live = newest_held();
    const auto is_whole = [&](const auto& each) {
      return each.value.at == live && each.value.is_whole;
    };
    if (live != state_summary::nothing && std::ranges::all_of(summaries_, is_whole)) {
      return {restored_from::own_memory, live};
    }
    for (const auto& [kind, try_to_restore] : tiers) {
      const auto at = try_to_restore();
      if (!at) continue;
      if (kind != tier::peers) job.timeline.fork(gen.ranks(), gen.number(), *at);
      constexpr std::array sources{restored_from::peers, restored_from::snapshot,
                                   restored_from::peers, restored_from::checkpoint};
      return {sources.at(static_cast<std::size_t>(kind)), *at};
    }
    start_afresh();
    return {restored_from::initial_values, {gen.number(), 0}};
  }

  void start_afresh() {
    require_no_older_run();
    require_equal_small_values(gen.ranks(), state, &state_contents::small_value::starting);
    if (gen.number() > 1) job.timeline.fork(gen.ranks(), gen.number(), {});
    set_initial_values();
    if (equalise) return equalise();
    require_equal_replicas(gen.ranks(), state, gen.mesh(), *job.device,
                           "a job without recovery cannot copy them, so initialise them alike");
  }

  /// A run whose log tells of a checkpoint has lost files if none has been loaded.
  void require_no_older_run() const {
    const auto& store = job.stores.checkpoints;
    const auto lost = from_coordinator(gen.ranks(), "lost checkpoints", [&] {
      std::string key;
      for (const auto& each : read_events(job.stores.run).events) {
        const version at{each.generation, static_cast<std::int64_t>(each.number("step"))};
        if (each.name != "checkpoint" || each.text("status") != "durable") continue;
        if (job.timeline.rollbacks().abandons(at) || is_complete(store, at)) continue;
        key = checkpoint_key(at);
      }
      return key;
    });
    if (!lost.empty()) {
      throw damage_error{fmt::format(
          "this run has saved {}, but now has no checkpoint with a manifest; bring its files back, "
          "or use a new run directory to start again",
          store.locate(lost))};
    }
    if (tiers.contains(tier::checkpoint)) return;
    if (!job.timeline.has_checkpoint(gen.ranks(), [](version) { return true; })) return;
    throw config_error{store.locate(checkpoints_folder) +
                       " has checkpoints, which a job without checkpointing cannot go on from; add "
                       "that component, or use a new run directory"};
  }

  std::function<void()> initialise_;
  summaries summaries_;  ///< In the order of their lowest ranks.
  std::shared_ptr<const local_shards> own_shards_;
  std::optional<exchanged_shards> shards_;
};

}  // namespace stint::detail
