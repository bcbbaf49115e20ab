// What a generation saves: on schedule, when members leave, and at the finish.
#include <algorithm>
#include <thread>
#include <utility>

#include <stint/elastic/detail/step_vote.hpp>
#include <stint/elastic/detail/watchdog.hpp>
#include <stint/job/detail/departures.hpp>
#include <stint/job/detail/integrity.hpp>
#include <stint/job/detail/services.hpp>
#include <stint/job/detail/steering.hpp>
#include <stint/job/detail/term.hpp>

namespace stint::detail {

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

void term::await_copies() noexcept {
  job_->checkpoints.await_copy();
  job_->snapshots.await_copy();
  integrity_->await();
}

}  // namespace stint::detail
