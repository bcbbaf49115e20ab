#include <fmt/core.h>
#include <algorithm>
#include <thread>
#include <utility>

#include <stint/core/half.hpp>
#include <stint/elastic/detail/recovery.hpp>
#include <stint/elastic/detail/step_vote.hpp>
#include <stint/elastic/detail/watchdog.hpp>
#include <stint/job/detail/departures.hpp>
#include <stint/job/detail/integrity.hpp>
#include <stint/job/detail/lobby.hpp>
#include <stint/job/detail/services.hpp>
#include <stint/job/detail/session.hpp>
#include <stint/job/detail/steering.hpp>

namespace stint::detail {

session::session(const options& setup, fingerprint backend, std::shared_ptr<copier> device,
                 std::optional<int> gpu) {
  auto completed = setup;
  completed.live_fingerprint.merge(backend);
  job_ = std::make_shared<services>(std::move(completed), std::move(device), gpu);
}

const topology::binding& session::binding() const { return job_->home.binding; }

std::unique_ptr<term> session::join() {
  job_->fate->throw_if_given_up();
  const lobby waiting{*job_, last_joined_};
  if (last_joined_ == 0 && !waiting.enter()) {
    waiting.throw_if_preempted();
    return nullptr;
  }
  job_->control.abandon(last_joined_, fault_kind::reported, "it asked for a new generation");
  const auto* kept = job_->last_state_lives.expired() ? nullptr : job_->last_state;
  job_->donations.lend(kept ? &kept->blocks : nullptr, kept ? pack(holding_of(*kept)) : "");
  const scope_exit take_back{[&] { job_->donations.withdraw(); }};
  const auto place = job_->control.await_generation(last_joined_, [&] { waiting.leave_if_told(); });
  if (!place) {
    job_->memory.discard();
    waiting.throw_if_preempted();
    return nullptr;
  }
  last_joined_ = place->generation;
  job_->futility.begin(*place);
  job_->events->begin_generation(*place);
  job_->health->desk().follow(place->generation, place->rank());
  return std::make_unique<term>(job_, *place);
}

void session::give_up(const std::string& cause) { job_->fate->give_up(last_joined_, cause); }

void session::preempt() { job_->notices.stop_job(); }

void session::report(finding sign) { job_->health->report(std::move(sign)); }

term::term(std::shared_ptr<services> job, const tenure& place)
    : job_{std::move(job)},
      place_{std::make_shared<const tenure>(place)},
      number_{place.generation},
      mesh_{place.rank(), place.size, job_->setup.axes, job_->setup.overlays},
      steering_{std::make_unique<steering>(*job_, place)},
      departures_{std::make_unique<departures>(*job_, place)},
      integrity_{std::make_unique<integrity>(*job_, place, mesh_)},
      clock_{std::make_unique<step_clock>(mesh_, job_->setup.health.straggler_factor)},
      watchdog_{std::make_unique<watchdog>(
          job_->setup, job_->control, place,
          watchdog::listeners{[this](const std::string& cause) { give_up(cause); },
                              [this](bool is_overdue) { job_->observer.suspect(is_overdue); },
                              [this] { conclude_dump(); }})} {
  job_->observer.follow(place, [this](rank_dump& dump) {
    dump.rank = mesh_.rank();
    dump.step = committed_;
    dump.collectives = watchdog_->calls().recent_calls();
    dump.phase = dump.step < 0 ? "connecting or restoring" : "in its own code";
    if (const auto name = job_->sections.longest()) dump.phase = "in the section '" + *name + "'";
    if (const auto what = watchdog_->awaited()) dump.phase = "waiting for " + *what;
  });
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if memory runs out.
term::~term() {
  conclude_dump();
  job_->observer.forget(number_);
  leave();
  await_copies();
  if (job_->control.has_ended(number_) && job_->control.last_fault().kind == fault_kind::stalled) {
    job_->testimony = watchdog_->calls().testimony(fmt::format("{}/{}", number_, steps_made_));
  }
}

void term::conclude_dump() {
  auto& control = job_->control;
  const bool is_stall =
      control.has_ended(number_) && control.last_fault().kind == fault_kind::stalled;
  job_->observer.conclude(*place_, is_stall);
}

bool term::is_stopping() const { return job_->is_stopping; }

bool term::is_preempted() const { return job_->is_preempted; }

void term::cross_check(const_view result) { integrity_->cross_check(result, step()); }

bool term::blame_non_finite(position share, const std::function<bool(position)>& is_finite) {
  const auto patience = timed_section("blaming a gradient", job_->setup.hang_timeout);
  return integrity_->blame_non_finite(share, is_finite, step());
}

std::vector<std::int64_t> term::checkpoint_steps() {
  restored();
  return steering_->checkpoint_steps();
}

std::string term::roll_back(std::int64_t step, flat_range skip) {
  restored();
  const auto patience = section("a rollback", job_->setup.hang_timeout + seconds{10});
  await_copies();
  if (auto refusal = steering_->roll_back_from_code(step, skip); !refusal.empty()) return refusal;
  const auto cause = fmt::format("the program rolled back to step {}", step);
  job_->futility.note(cause);
  throw regroup{cause};
}

bool term::is_coordinator() const { return place_->is_coordinator(); }

std::int64_t term::step() const { return restored().at.step; }

const topology::host& term::machine() const { return job_->home.machine; }

bootstrap term::rendezvous() {
  const auto exchange = [this](const std::string& mine) {
    return agree(mine).by_rank(mesh_.size());
  };
  const auto& setup = job_->setup;
  return {.rank = mesh_.rank(),
          .size = mesh_.size(),
          .exchange = exchange,
          .host = setup.host,
          .domain = job_->home.neighbourhood(),
          .address = job_->donations.self().ip,
          .timeout = seconds{1e8},  // The watchdog decides.
          .abort_timeout = setup.abort_timeout,
          .stop = watchdog_->stop_token(),
          .on_failure = [this](const std::string& cause) { watchdog_->fail(cause); },
          .on_fatal = std::bind_front(&last_resort::give_up, job_->fate, number_),
          .on_stranger = job_->on_stranger(),
          .generation = setup.resize_communicators ? number_ : 0,
          .may_grow = setup.grow_communicators};
}

registration term::watch(foreign_traffic traffic) { return watchdog_->watch(std::move(traffic)); }

registration term::timed_section(const std::string& name, seconds limit) {
  if (!is_finite(static_cast<float>(limit.count())) || limit <= seconds{0} ||
      limit > seconds{1e8}) {
    throw config_error{"the section '" + name +
                       "' needs a limit of more than 0 s and at most 1e8 s"};
  }
  const auto patience = std::make_shared<registration>(section(name, limit));
  return registration{
      [patience, stop_timing = job_->sections.start_timing(name)] { stop_timing(); }};
}

registration term::section(const std::string& name, seconds limit) {
  return registration{
      [job = job_, entry = job_->sections.begin(name, limit)] { job->sections.end(entry); }};
}

std::function<void(const call&)> term::audit(const std::string& axis) {
  auto& log = axis.empty() ? watchdog_->calls().add("the world", 0, {mesh_.rank(), mesh_.size()})
                           : watchdog_->calls().add(axis, mesh_.across_others({axis}).index,
                                                    mesh_.along(axis));
  // After an abort, garbage can lead a rank to other calls.
  return [&log, stop = watchdog_->stop_token()](const call& request) {
    if (!stop.stop_requested()) log.note(request);
  };
}

void term::probe_with(std::function<std::optional<std::string>()> probe) {
  watchdog_->probe_with(std::move(probe));
}

void term::close_step(const char* with, const std::function<void()>& wait) {
  if (!watchdog_->stop_token().stop_requested()) watchdog_->calls().close_with(with);
  watchdog_->bound("the step's work on the device", wait);
}

void term::throw_if_ended() const { job_->control.throw_if_ended(number_); }

void term::abandon(const std::string& cause) {
  // What ended the generation says more than the abort that followed.
  const bool has_ended = job_->control.has_ended(number_);
  job_->futility.note(has_ended ? job_->control.last_fault().cause : cause);
  job_->control.vouch(number_);
  job_->control.abandon(number_, fault_kind::reported, cause);
  watchdog_->stop();
}

void term::leave() {
  job_->control.vouch(number_);
  job_->control.abandon(number_, fault_kind::reported, "it left the generation");
  watchdog_->stop();
}

void term::settle() {
  watchdog_->settle();
  drain([&] {
    await_copies();
    job_->device->synchronize();  // It also finds a device that was lost in a call of the user's.
  });
}

void term::drain(const std::function<void()>& wait) {
  watchdog_->bound("the step's work on the device", wait);
  job_->fate->throw_if_given_up();
}

void term::give_up(const std::string& cause) {
  job_->fate->give_up(number_, cause);
  leave();
}

void term::restart_if_asked(const std::string& cause) {
  if (!job_->setup.restart_processes) return;
  job_->control.vouch(number_);
  // A broken collective is often the echo of a death, which the control tree is about to name.
  if (!job_->control.has_ended(number_)) std::this_thread::sleep_for(seconds{0.1});
  job_->control.abandon(number_, fault_kind::reported, cause);
  job_->control.await_end(number_);
  if (job_->control.last_fault().kind != fault_kind::none) job_->control.await_finish();
  job_->snapshots.await_secured();
  job_->observer.flush();
  give_up("restarting; " + job_->control.last_fault().cause);
  job_->fate->throw_if_given_up();
}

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

bool term::commit(const std::function<void()>& update, const step_report& report,
                  std::optional<seconds> in_collectives) {
  auto& whole = restored();
  const version next{number_, whole.at.step + 1};
  const auto votes = vote_on_step(report, in_collectives);
  auto agreed = step_vote::outcome(votes);
  const auto wish = steering_->accept(agreed, next.step);
  whole.invalidate();
  if (!agreed.skip) update();
  whole.remember_small_values();
  whole.confirm(next, number_);
  committed_ = next.step;
  record_step(report, votes, agreed);

  try {
    integrity_->judge(votes.counts);
  } catch (const regroup& problem) {
    abandon(problem.what());  // The step counts, so it is the next call that throws.
    return !agreed.skip;
  }
  const bool is_handed_over = wish || agreed.is_leaving;
  if (!votes.busy)
    blocked_ += time_taken([&] { job_->snapshot_times.take(whole, is_handed_over); });
  save_as(agreed);
  if (is_handed_over) try {
      const auto patience = section("an order", 3 * job_->setup.hang_timeout + seconds{10});
      if (wish) steering_->obey(*wish, next.step, !votes.busy);
      if (agreed.is_leaving && !job_->is_stopping) see_off_leavers(!votes.busy);
    } catch (const regroup& problem) {
      abandon(problem.what());
    }
  return !agreed.skip;
}

tally term::vote_on_step(const step_report& report, std::optional<seconds> in_collectives) {
  const auto next = step() + 1;
  const auto& snapshots = job_->snapshot_times;
  blocked_ += time_taken([&] {
    watchdog_->bound("a snapshot's copy", [&] { await_copies(); });
    if (!snapshots.must_wait_at(next) || job_->snapshots.is_secured()) return;
    const auto patience = section("securing a snapshot", job_->setup.hang_timeout);
    job_->snapshots.await_secured();
  });
  watchdog_->check();
  if (*job_->abandoned_generation == number_) throw regroup{"the run has been rolled back"};

  const bool save_is_due = job_->saves.is_due(next, is_coordinator());
  const step_vote flags{report.skip,
                        save_is_due,
                        job_->checkpoints.busy(),
                        job_->checkpoints.has_failed(),
                        departures_->is_wanted(),
                        steering_->proposal()};
  auto mine = tally::of(mesh_.rank(), flags.text());
  // Two passes over the state's memory behind one step would hold up the next.
  const bool is_taken = (save_is_due || (steps_made_ == 1 && prepares_to_save())) &&
                        job_->saves.every() > 2 && snapshots.is_on();
  mine.busy = snapshots.is_busy() || snapshots.is_early(next) ||
              (is_taken && !snapshots.must_wait_at(next));
  mine.counts = counts_for(report, in_collectives);
  auto votes = vote(round_kind::step, std::move(mine));
  clock_->begin_step();
  return votes;
}

histograms term::counts_for(const step_report& report, std::optional<seconds> in_collectives) {
  auto counts = clock_->measure(
      report, in_collectives,
      {std::exchange(blocked_, {}), std::exchange(*state_->data_wait, {}) + report.data_wait,
       job_->sections.take_times()});
  counts.insert(integrity_->digests().begin(), integrity_->digests().end());
  return counts;
}

/// With snapshots, a restore leaves that to the second step.
bool term::prepares_to_save() const {
  return job_->snapshot_times.is_on() && job_->saves.every() > 0;
}

void term::save_as(const step_vote& agreed) {
  const auto& whole = *state_;
  if (auto lag = agreed.save ? job_->lag.note(step(), agreed) : std::nullopt) {
    record(*std::move(lag));
  }
  if (agreed.save && agreed.writer_is_busy) {
    record({"checkpoint", number_, {{"step", step()}, {"status", "skipped"}, {"blocked_s", 0.0}}});
  } else if (agreed.save) {
    blocked_ += time_taken([&] { job_->checkpoints.save(whole, mesh_, whole.at); });
    saved_step_ = step();
  } else if (steps_made_ == 2 && prepares_to_save()) {
    job_->checkpoints.prepare(whole, mesh_);
  }
  const auto every = job_->setup.health.compare_every;
  if (saved_step_ == step() || (every > 0 && step() % every == 0)) {
    integrity_->compare_replicas(whole);
  }
}

void term::see_off_leavers(bool has_snapshot) {
  const auto secure_snapshot = [&] {
    job_->snapshots.await_secured();
    if (has_snapshot) return;
    agree("");
    job_->snapshot_times.take(*state_, true);
    job_->snapshots.await_secured();
  };
  departures_->see_off(step(), {secure_snapshot, [&] { save_durably(true); }, is_anything_split_});
  // The time is short, and the user's code after the loop comes before `finish`.
  if (is_preempted() && saved_step_ != step()) {
    job_->checkpoints.save(*state_, mesh_, state_->at);
    saved_step_ = step();
  }
}

/// A round that ends a step, and throws if the ranks' calls in it have differed.
tally term::vote(round_kind kind, tally answer) {
  auto& calls = watchdog_->calls();
  answer.balance = calls.balance();
  tally votes;
  watchdog_->bound("the vote", [&] { votes = job_->control.round(number_, kind, answer); }, false);
  if (votes.balance != 0) {
    hold_inquest(calls.testimony(""));
    throw config_error{"the ranks have called different collectives late in a long step"};
  }
  calls.clear();
  return votes;
}

void term::hold_inquest(const std::string& testimony) {
  if (const auto mismatch = call_audit::find_mismatch(agree(testimony)))
    throw config_error{*mismatch};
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

void term::await_copies() noexcept {
  job_->checkpoints.await_copy();
  job_->snapshots.await_copy();
  integrity_->await();
}

void term::record_step(const step_report& report, const tally& votes, const step_vote& agreed) {
  // A generation's first step includes its start-up.
  const auto took = watchdog_->lap();
  if (++steps_made_ == 1) job_->salvager.track(*state_, mesh_, job_->snapshot_times.is_on());
  if (steps_made_ > 1) job_->steps.note(took);
  watchdog_->progress(steps_made_ > 1 ? job_->steps.allowance(job_->setup)
                                      : job_->setup.hang_timeout);
  job_->futility.progress(step());

  event news{"step", number_, {{"step", step()}}};
  if (report.loss) news.fields["loss"] = *report.loss;
  if (report.flops > 0) news.fields["flops"] = report.flops;
  if (agreed.skip) news.fields["status"] = "skipped";
  if (votes.spares > 0) news.fields["spares"] = std::int64_t{votes.spares};
  clock_->describe(votes.counts, mesh_.size(), news);
  record(std::move(news));

  const bool begins_save = agreed.save && !agreed.writer_is_busy;
  if (auto tuned = job_->saves.note(step(), took, agreed.writer_is_busy, begins_save)) {
    record(*std::move(tuned));
  }
  const bool has_substitute =
      std::ssize(votes.spare_hosts) > std::ranges::count(votes.spare_hosts, job_->setup.host);
  if (auto slow = clock_->judge(votes.counts, has_substitute))
    job_->health->report(*std::move(slow));
}

void term::record(event news) {
  news.generation = number_;
  job_->events->record_once(*place_, std::move(news));
}

void term::finish() {
  watchdog_->check();
  const bool saves = job_->setup.checkpoint_at_finish || is_stopping();
  const auto& whole = restored();
  if (saves) integrity_->compare_replicas(whole);
  watchdog_->bound("a digest", [&] { integrity_->await(); });
  auto mine = tally::of(mesh_.rank(), "");
  mine.counts = counts_for({}, std::nullopt);
  const auto counts = vote(round_kind::exchange, mine).counts;
  // Each wait for a write has a deadline of its own.
  const auto patience = section("the last checkpoint", 3 * job_->setup.hang_timeout + seconds{10});
  integrity_->judge(counts);
  const auto blocked = time_taken([&] { save_durably(saves); });
  steering_->conclude();
  event news{"finish", number_, {{"step", step()}}};
  clock_->describe(counts, mesh_.size(), news);
  news.fields["blocked_s"] = news.number("blocked_s") + blocked.count();
  if (is_stopping()) news.fields["status"] = is_preempted() ? "preempted" : "stopped";
  record(std::move(news));
  job_->events->flush();
  job_->control.round(number_, round_kind::finish, tally::of(mesh_.rank(), "finish"));
  job_->control.await_finish();
  job_->has_finished = !is_preempted();
  job_->memory.discard();
}

state_contents& term::restored() const {
  if (state_ == nullptr) throw config_error{"call restore first in each generation"};
  return *state_;
}

tally term::agree(const std::string& answer) {
  return job_->control.round(number_, round_kind::exchange, tally::of(mesh_.rank(), answer));
}

/// Also waits for a periodic save that is still being written.
void term::save_durably(bool is_needed) {
  auto& whole = restored();
  const auto failure_of_any_write = [&] {
    try {
      job_->checkpoints.flush();
    } catch (const error& problem) {
      return agree(problem.what()).distinct().back();
    }
    return agree("").distinct().back();
  };
  const auto is_durable = [&] {
    const auto all = is_coordinator() ? list_checkpoints(job_->checkpoint_store)
                                      : std::vector<checkpoint_info>{};
    const bool found = std::ranges::any_of(all, [&](const auto& each) {
      return each.at.step == whole.at.step && each.at.generation >= whole.at.generation;
    });
    return agree(found ? "durable" : "").distinct().back() == "durable";
  };

  auto failure = failure_of_any_write();
  if (!is_needed || is_durable()) return;
  if (saved_step_ != whole.at.step) {
    job_->checkpoints.save(whole, mesh_, {number_, whole.at.step});
    failure = failure_of_any_write();
    if (is_durable()) return;
  }
  // A new generation gives the checkpoint a new name. A new process would only train again.
  const auto problem = "the last step could not be saved: " + failure;
  if (++job_->failed_final_saves == 3) throw config_error{problem};
  std::this_thread::sleep_for(seconds{job_->failed_final_saves});
  throw regroup{problem};
}

}  // namespace stint::detail
