// What a generation saves: on schedule, when members leave, and at the finish.
#include <algorithm>
#include <bit>
#include <thread>
#include <utility>

#include <stint/control/detail/command_executor.hpp>
#include <stint/control/detail/drain.hpp>
#include <stint/elastic/detail/events/user_events.hpp>
#include <stint/elastic/detail/membership/voting/step_vote.hpp>
#include <stint/elastic/detail/watchdog/watchdog.hpp>
#include <stint/health/detail/corruption_detector.hpp>
#include <stint/job/detail/generation_impl.hpp>
#include <stint/job/detail/services.hpp>

namespace stint::detail {

struct save_failure {
  std::string cause;
  bool may_pass;  ///< It is the store's, such as an outage or a full disk.
};

/// With snapshots, a restore leaves that to the second step.
bool generation_impl::prepares_to_save() const {
  return job_->snapshot_times.is_on() && job_->saves.every() > 0;
}

void generation_impl::save_as(const step_vote& agreed) {
  const auto& whole = *state_;
  if (auto lag = agreed.save ? job_->lag.note(step(), agreed) : std::nullopt) {
    record(*std::move(lag));
  }
  if (agreed.save && agreed.writer_is_busy) {
    record({"checkpoint", number_, {{"step", step()}, {"status", "skipped"}, {"blocked_s", 0.0}}});
  } else if (agreed.save) {
    state_watch_->require_vectors_in_place();
    blocked_ += time_taken([&] { job_->checkpoints.save(whole, mesh_, whole.at); });
    saved_step_ = step();
  } else if (steps_made_ == 2 && prepares_to_save()) {
    job_->checkpoints.prepare(whole, mesh_);
  }
  const auto every = job_->setup.health.compare_every;
  // Powers of two find a mistake of the program's at once, and cost a long run nothing.
  if (saved_step_ == step() || (every > 0 && step() % every == 0) ||
      std::has_single_bit(static_cast<std::uint64_t>(step()))) {
    integrity_->compare_replicas(whole);
  }
}

void generation_impl::see_off_leavers(bool has_snapshot) {
  const auto secure_snapshot = [&] {
    job_->snapshots.await_secured();
    if (has_snapshot) return;
    agree("");
    job_->snapshot_times.take(*state_, true);
    job_->snapshots.await_secured();
  };
  departures_->see_off(step(), {secure_snapshot, [&] { save_durably(true); }, is_anything_split_});
}

/// Collective. It waits only briefly, since a store that stalls must not hold up the user's code.
bool generation_impl::writers_become_idle() try {
  const auto due = deadline_after(job_->setup.heartbeat_timeout / 2);
  while (job_->checkpoints.busy() && clock::now() < due)
    std::this_thread::sleep_for(seconds{0.002});
  return !agree(job_->checkpoints.busy() ? "busy" : "").answers.contains("busy");
} catch (const regroup& problem) {
  abandon(problem.what());
  return false;
}

/// The user's code after the loop comes before `finish`, and may fail or take long. It may already
/// have failed on another rank, so this goes ahead even if the generation has ended.
void generation_impl::begin_last_save(bool is_writer_busy) {
  const bool is_last = is_stopping() || (step() == last_step_ && job_->setup.checkpoint_at_finish);
  if (is_preempted()) job_->checkpoints.make_urgent();
  if (!is_last || saved_step_ == step()) return;
  state_watch_->require_vectors_in_place();
  const auto patience = section("the last checkpoint", job_->setup.hang_timeout + seconds{10});
  blocked_ += time_taken([&] {
    if (is_writer_busy && !is_preempted() && !writers_become_idle()) return;
    saved_step_ = step();
    try {
      job_->checkpoints.save(*state_, mesh_, state_->at);
    } catch (const storage_error&) {  // NOLINT(bugprone-empty-catch): `finish` meets it again.
    }
  });
}

/// For an exception after the loop. The launcher may end all processes as soon as this one exits,
/// so the other ranks get as long again as it took to write its part, and a little more.
void generation_impl::await_last_save() const try {
  const bool is_last = saved_step_ == last_step_ || is_stopping();
  if (saved_step_ < 0 || saved_step_ != committed_ || !is_last || job_->has_finished) return;
  const auto writing = time_taken([&] { job_->checkpoints.drain(); });
  const auto due = deadline_after(writing + job_->setup.heartbeat_timeout / 2);
  while (!job_->checkpoints.has_failed() && job_->failed_final_saves == 0 && clock::now() < due &&
         !is_complete(job_->checkpoint_store, {number_, saved_step_})) {
    std::this_thread::sleep_for(seconds{0.05});
  }
} catch (const error&) {  // NOLINT(bugprone-empty-catch): the exception under way says more.
}

/// For an exception of the program's within its loop. If it strikes all ranks, their parts make a
/// checkpoint. The write goes on while the process leaves the job, so that it holds up nobody.
void generation_impl::save_before_unwinding() noexcept try {
  const bool saves = job_->setup.checkpoint_at_finish || job_->saves.every() > 0;
  if (!saves || was_abandoned_ || committed_ <= 0 || saved_step_ == committed_) return;
  if (job_->last_state_lives.expired() || job_->has_finished || is_durable_) return;
  leave();
  state_watch_->require_vectors_in_place();
  job_->checkpoints.save(*state_, mesh_, {number_, step()});
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the program's says more.
}

/// Collective. For a job that is making no progress, and so may soon be ended by anybody.
void generation_impl::save_before_giving_up() {
  if (step() == 0 || (!job_->setup.checkpoint_at_finish && job_->saves.every() == 0)) return;
  const auto patience = section("the last checkpoint", 3 * job_->setup.hang_timeout + seconds{10});
  try_to_save(true);
}

void generation_impl::finish() {
  watchdog_->check();
  if (const auto skipped = job_->skipped_in_a_row; skipped > 0 && skipped >= step()) {
    throw no_progress{"every step of this run was skipped, or had a loss that is not finite"};
  }
  const bool saves = job_->setup.checkpoint_at_finish || is_stopping();
  const auto& whole = restored();
  state_watch_->require_vectors_in_place();
  if (saves) integrity_->compare_replicas(whole);
  watchdog_->bound("a digest", [&] { integrity_->await(); });
  auto mine = vote_set::of(mesh_.rank(), "");
  mine.counts = counts_for({}, std::nullopt);
  const auto counts = vote(round_kind::exchange, mine).counts;
  // Each wait for a write has a deadline of its own.
  const auto patience = section("the last checkpoint", 3 * job_->setup.hang_timeout + seconds{10});
  user_events_->settle(counts);
  integrity_->judge(counts);
  const auto blocked = time_taken([&] { save_durably(saves); });
  steering_->conclude();
  event news{"finish", number_, {{"step", step()}}};
  clock_->describe(counts, mesh_.size(), news);
  news.fields["blocked_s"] = news.number("blocked_s") + blocked.count();
  if (is_stopping()) news.fields["status"] = is_preempted() ? "preempted" : "stopped";
  record(std::move(news));
  job_->events->flush();
  job_->control.round(number_, round_kind::finish, vote_set::of(mesh_.rank(), "finish"));
  job_->control.await_finish();
  job_->has_finished = !is_preempted();
  job_->memory.discard();
}

/// Collective. A store that is down is waited for, up to the regroup timeout, since the state is
/// still alive. Each try is a new generation, which gives the checkpoint a new name.
void generation_impl::save_durably(bool is_needed) {
  auto& failures = job_->failed_final_saves;
  const auto failure = try_to_save(is_needed);
  if (!failure) {
    failures = 0;
    return;
  }
  const auto& setup = job_->setup;
  if (++failures == 1) job_->final_save_due = deadline_after(setup.regroup_timeout);
  const auto problem = "the last step could not be saved: " + failure->cause;
  const bool may_wait = failure->may_pass && clock::now() < job_->final_save_due;
  if (failures >= 3 && !may_wait) throw config_error{problem};
  job_->restarts.excuse(setup.regroup_timeout);
  std::this_thread::sleep_for(std::min({seconds{failures}, seconds{30}, setup.hang_timeout}));
  throw regroup{problem};
}

/// Collective. It also waits for a periodic save that is still being written.
std::optional<save_failure> generation_impl::try_to_save(bool is_needed) {
  auto& whole = restored();
  std::string worst;  // A letter for its kind, and then the cause.
  const auto on_all_ranks = [&](const std::function<void()>& action) {
    std::string mine;
    try {
      action();
    } catch (const storage_error& problem) {
      mine = std::string{"a"} + problem.what();
    } catch (const error& problem) {
      mine = std::string{"b"} + problem.what();
    }
    worst = std::max(worst, agree(mine).distinct().back());
  };
  const auto is_durable = [&] {
    std::vector<checkpoint_info> all;
    on_all_ranks([&] {
      if (is_coordinator()) all = list_checkpoints(job_->checkpoint_store);
    });
    const bool found = std::ranges::any_of(all, [&](const auto& each) {
      return each.at.step == whole.at.step && each.at.generation >= whole.at.generation;
    });
    return agree(found ? "durable" : "").answers.contains("durable");
  };

  on_all_ranks([&] { job_->checkpoints.flush(); });
  if (!is_needed || is_durable()) return std::nullopt;
  if (std::exchange(saved_step_, whole.at.step) != whole.at.step) {
    worst.clear();
    on_all_ranks([&] {
      job_->checkpoints.save(whole, mesh_, {number_, whole.at.step});
      job_->checkpoints.flush();
    });
    if (is_durable()) return std::nullopt;
  }
  if (!worst.empty()) return save_failure{worst.substr(1), worst[0] == 'a'};
  return save_failure{"all ranks have written their shards, but not all can be seen in " +
                          job_->checkpoint_store.locate(checkpoints_folder),
                      false};
}

void generation_impl::await_copies() noexcept {
  job_->checkpoints.await_copy();
  job_->snapshots.await_copy();
  integrity_->await();
}

}  // namespace stint::detail
