// How a generation gets its state.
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
  recovery rescue{
      members,
      whole,
      {&job_->donations, setup.snapshots ? &job_->memory : nullptr, &job_->records, storage,
       between_devices, [this] { await_replacements(); }, job_->checkpoints.newest()}};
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

void term::await_replacements() {
  const auto& setup = job_->setup;
  if (mesh_.size() == setup.ranks) return;
  const auto patience = section("waiting for replacements", setup.join_timeout);
  if (!job_->replacements_due) job_->replacements_due = deadline_after(setup.join_timeout);
  record({"waiting",
          number_,
          {{"cause", "the missing ranks' replacements may bring the rest of a snapshot"}}});
  // They are let in as after a step.
  while (true) {
    const auto answer =
        tally::of(mesh_.rank(), clock::now() < *job_->replacements_due ? "wait" : "go on");
    const auto all = job_->control.round(number_, round_kind::step, answer);
    throw_if_ended();
    if (all.answers.contains("go on")) return;
    std::this_thread::sleep_for(seconds{0.02});
  }
}

state_contents& term::restored() const {
  if (state_ == nullptr) throw config_error{"call restore first in each generation"};
  return *state_;
}

}  // namespace stint::detail
