// How a generation gets its state.
#include <fmt/core.h>

#include <functional>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include <stint/control/detail/command_executor.hpp>
#include <stint/elastic/detail/recovery/recovery.hpp>
#include <stint/elastic/detail/watchdog/watchdog.hpp>
#include <stint/health/detail/corruption_detector.hpp>
#include <stint/job/detail/generation_impl.hpp>
#include <stint/job/detail/services.hpp>

namespace stint::detail {

restored_from generation_impl::restore(state_contents& whole,
                                       const std::function<void()>& initialise,
                                       const direct_fetch& between_devices) {
  if (state_ != nullptr) throw config_error{"restore is called once in each generation"};
  const auto& setup = job_->setup;
  const auto range = job_->device->trace("stint: restore");
  const auto begun = clock::now();
  watchdog_->progress(setup.hang_timeout);
  await_copies();
  job_->snapshots.await_secured();
  check_for_mismatch(job_->recorded_calls);
  job_->recorded_calls.clear();
  steering_->catch_up(whole);

  assembly members{job_->control, *place_};
  const load_context storage{.run = job_->checkpoint_store,
                             .device = job_->device.get(),
                             .exchange = {},
                             .on_event = [this](event news) { record(std::move(news)); },
                             .identity = setup.fingerprint,
                             .settings = setup.live_fingerprint,
                             .allowed = setup.allow,
                             .past = &*job_->past};
  const auto before_starting_afresh = [&] {
    require_shared_checkpoints();
    try {
      require_key_if_encrypted(job_->checkpoint_store);  // A later member may have brought one.
    } catch (const storage_error& problem) {
      throw regroup{problem.what()};
    }
    require_no_lost_checkpoints();
    require_equal_small_values(members, whole, &state_contents::small_value::starting);
  };
  recovery rescue{
      members,
      whole,
      {&job_->donations, setup.snapshots ? &job_->memory : nullptr, &job_->records, storage,
       between_devices, std::bind_front(&generation_impl::await_replacements, this),
       before_starting_afresh, job_->checkpoints.newest()}};
  const auto source = rescue.run(initialise);
  const bool is_launch =
      source == restored_from::initial_values || source == restored_from::checkpoint;
  if (is_launch) require_distinct_pieces(whole, mesh_, rescue.all_metadata());
  state_watch_ =
      std::make_unique<state_watch>(whole, *job_->device, is_launch && !job_->last_restore);
  job_->replacements_due.reset();
  is_anything_split_ = rescue.is_anything_split();
  auto memory_use = job_->snapshot_times.begin(members, whole, mesh_, is_anything_split_, [&] {
    return take_inventory(members, job_->donations, job_->memory);
  });
  job_->last_state = state_ = &whole;
  job_->last_state_lives = whole.lifetime.watch();
  committed_ = step();
  is_durable_ = source == restored_from::checkpoint;
  job_->lag.begin_generation(step());
  job_->saves.begin_generation(step(), steering_->count_losses(source, step()));
  integrity_->begin(step());
  if (job_->saves.every() > 0 && !memory_use) job_->checkpoints.prepare(whole, mesh_);
  watchdog_->progress(setup.hang_timeout);
  record_restore(source, elapsed_since(begun));
  if (memory_use) record(std::move(*memory_use));
  // A death and a replacement take two generations, so this is more than one fault.
  if (job_->generations_without_step >= 4) save_before_giving_up();
  return source;
}

/// Hosts that meet elsewhere may each have a disk of their own under the checkpoints' path. A store
/// that fails is left to the first save.
void generation_impl::require_shared_checkpoints() {
  const auto& store = job_->checkpoint_store;
  const auto& setup = job_->setup;
  if (setup.checkpoint_dir.empty() && setup.rendezvous.empty()) return;
  std::string key;
  if (is_coordinator() && mesh_.size() > 1 && scheme_of(store.locate("")).empty()) try {
      const auto name = "visible-" + random_token();
      store.create(name, bytes_of(""));
      key = name;
    } catch (const storage_error&) {  // NOLINT(bugprone-empty-catch)
    }
  const scope_exit tidy_up{[&store, mine = key] {
    try {
      if (!mine.empty()) store.remove(mine);
    } catch (const storage_error&) {  // NOLINT(bugprone-empty-catch): it is an empty file.
    }
  }};
  key = agree(key).distinct().back();
  bool sees_it = true;
  try {
    sees_it = key.empty() || store.size(key);
  } catch (const storage_error&) {  // NOLINT(bugprone-empty-catch)
  }
  const auto apart = agree(sees_it ? "" : setup.host).distinct().back();
  if (apart.empty()) return;
  throw config_error{
      fmt::format("{} on {} is not the folder that the other hosts have there; "
                  "checkpoints need one that all hosts share",
                  store.locate(""), apart)};
}

/// A run whose log tells of a checkpoint has lost files if it now has none.
void generation_impl::require_no_lost_checkpoints() {
  std::string lost;
  if (is_coordinator()) try {
      for (const auto& each : read_events(job_->run).events) {
        const version at{each.generation, static_cast<std::int64_t>(each.number("step"))};
        if (each.name != "checkpoint" || each.text("status") != "durable") continue;
        if (job_->past->abandons(at) || is_complete(job_->checkpoint_store, at)) continue;
        lost = checkpoint_key(at);
      }
    } catch (const storage_error& problem) {
      throw regroup{problem.what()};
    }
  lost = agree(lost).distinct().back();
  if (lost.empty()) return;
  throw damage_error{fmt::format(
      "this run has saved {}, but now has no checkpoint with a manifest; bring its files back, or "
      "use a new run directory to start again",
      job_->checkpoint_store.locate(lost))};
}

/// Its spans let a ledger do without the hosts' clocks.
void generation_impl::record_restore(restored_from source, seconds took) {
  const auto& setup = job_->setup;
  event news{"restore"};
  news.fields["step"] = step();
  news.fields["source"] = name_of(source);
  news.fields["seconds"] = took.count();
  news.fields["seated_s"] = elapsed_since(seated_).count();
  news.fields["ranks"] = std::int64_t{mesh_.size()};
  news.fields["wanted"] = std::int64_t{setup.ranks};
  if (setup.peak_flops > 0) news.fields["peak_flops"] = setup.peak_flops;
  if (const auto last = std::exchange(job_->last_restore, {{number_, clock::now()}})) {
    news.fields["previous"] = last->first;
    news.fields["since_previous_s"] = elapsed_since(last->second).count();
  }
  record(std::move(news));
  job_->sections.take_times();
  *state_->data_wait = {};
  clock_->start();
}

/// Hosts that are waiting for their NVLink fabric get as long as that may take, and are waited for
/// even if the world is full or has no part of a snapshot. Only the coordinator knows of them.
void generation_impl::await_replacements(bool has_part) {
  const auto& setup = job_->setup;
  assembly members{job_->control, *place_};
  std::set<std::string> present;
  for (const auto& each : members.members()) present.insert(each.host);
  for (const auto& each : place_->spares) present.insert(each.host);
  seconds for_fabric{};
  if (is_coordinator()) try {
      for_fabric = job_->health->desk().domain().longest_wait_except(present);
    } catch (const storage_error& problem) {
      throw regroup{problem.what()};
    }
  const bool awaits_ranks = has_part && mesh_.size() < setup.ranks;
  if (!awaits_ranks && !agree(for_fabric > seconds{0} ? "wait" : "").answers.contains("wait"))
    return;

  const auto longest =
      setup.join_timeout + setup.health.fabric_timeout + domain_findings::same_event;
  const auto patience = section("waiting for replacements", longest);
  if (!job_->replacements_due) job_->replacements_due = deadline_after(setup.join_timeout);
  const auto fabric_due = deadline_after(for_fabric);
  record({"waiting",
          number_,
          {{"cause", "the missing ranks' replacements may bring the rest of a snapshot"}}});
  // They are let in as after a step. A new spare does not end the generation by itself.
  for (bool has_new_spare = false;; std::this_thread::sleep_for(seconds{0.02})) {
    const auto* answer = awaits_ranks && clock::now() < *job_->replacements_due ? "wait" : "go on";
    if (clock::now() < fabric_due) answer = has_new_spare ? "regroup" : "fabric";
    const auto all =
        job_->control.round(number_, round_kind::step, vote_set::of(mesh_.rank(), answer));
    throw_if_ended();
    if (all.answers.contains("regroup")) {
      job_->restarts.excuse(longest);
      throw regroup{"a new spare may bring the rest of a snapshot"};
    }
    if (all.answers.contains("go on") && !all.answers.contains("fabric")) return;
    has_new_spare = all.spares > std::ssize(place_->spares);
  }
}

state_contents& generation_impl::restored() const {
  if (state_ == nullptr) throw config_error{"call restore first in each generation"};
  return *state_;
}

}  // namespace stint::detail
