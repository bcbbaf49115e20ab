// How a generation gets its state.
#include <functional>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include <stint/elastic/detail/recovery.hpp>
#include <stint/elastic/detail/watchdog.hpp>
#include <stint/job/detail/integrity.hpp>
#include <stint/job/detail/services.hpp>
#include <stint/job/detail/steering.hpp>
#include <stint/job/detail/term.hpp>

namespace stint::detail {

restored_from term::restore(state_contents& whole, const std::function<void()>& initialise,
                            const direct_fetch& between_devices) {
  if (state_ != nullptr) throw config_error{"restore is called once in each generation"};
  const auto& setup = job_->setup;
  const auto range = job_->device->trace("stint: restore");
  const auto begun = clock::now();
  watchdog_->progress(setup.hang_timeout);
  await_copies();
  job_->snapshots.await_secured();
  hold_inquest(job_->testimony);
  job_->testimony.clear();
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
  recovery rescue{members,
                  whole,
                  {&job_->donations, setup.snapshots ? &job_->memory : nullptr, &job_->records,
                   storage, between_devices, std::bind_front(&term::await_replacements, this),
                   job_->checkpoints.newest()}};
  const auto source = rescue.run(initialise);
  job_->replacements_due.reset();
  is_anything_split_ = rescue.is_anything_split();
  auto memory_use = job_->snapshot_times.begin(members, whole, mesh_, is_anything_split_, [&] {
    return take_inventory(members, job_->donations, job_->memory);
  });
  job_->last_state = state_ = &whole;
  job_->last_state_lives = whole.lifeline.watch();
  committed_ = step();
  job_->lag.begin_generation(step());
  job_->saves.begin_generation(step(), steering_->count_losses(source, step()));
  integrity_->begin(step());
  if (job_->saves.every() > 0 && !memory_use) job_->checkpoints.prepare(whole, mesh_);
  watchdog_->progress(setup.hang_timeout);
  record_restore(source, elapsed_since(begun));
  if (memory_use) record(std::move(*memory_use));
  return source;
}

/// Its spans let a ledger do without the hosts' clocks.
void term::record_restore(restored_from source, seconds took) {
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
void term::await_replacements(bool has_part) {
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
        job_->control.round(number_, round_kind::step, tally::of(mesh_.rank(), answer));
    throw_if_ended();
    if (all.answers.contains("regroup")) {
      job_->futility.excuse(longest);
      throw regroup{"a new spare may bring the rest of a snapshot"};
    }
    if (all.answers.contains("go on") && !all.answers.contains("fabric")) return;
    has_new_spare = all.spares > std::ssize(place_->spares);
  }
}

state_contents& term::restored() const {
  if (state_ == nullptr) throw config_error{"call restore first in each generation"};
  return *state_;
}

}  // namespace stint::detail
