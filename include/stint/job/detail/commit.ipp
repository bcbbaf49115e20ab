// How a step is voted on, applied and logged.
#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include <stint/control/detail/command_executor.hpp>
#include <stint/control/detail/drain.hpp>
#include <stint/core/half.hpp>
#include <stint/elastic/detail/events/user_events.hpp>
#include <stint/elastic/detail/membership/voting/step_vote.hpp>
#include <stint/elastic/detail/watchdog/watchdog.hpp>
#include <stint/health/detail/corruption_detector.hpp>
#include <stint/job/detail/generation_impl.hpp>
#include <stint/job/detail/services.hpp>

namespace stint::detail {

bool generation_impl::commit(const std::function<void()>& update, const step_report& report,
                             std::optional<seconds> in_collectives) {
  auto& whole = restored();
  const version next{number_, whole.at.step + 1};
  const auto votes = vote_on_step(report, in_collectives);
  require_complete_loss(votes.counts);
  auto agreed = step_vote::outcome(votes);
  const auto wish = steering_->accept(agreed, next.step);
  whole.invalidate();
  if (!agreed.skip) update();
  whole.remember_small_values();
  whole.confirm(next, number_);
  committed_ = next.step;
  is_durable_ = false;
  record_step(report, votes, agreed);
  state_watch_->after_update();

  try {
    user_events_->settle(votes.counts);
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
      return !agreed.skip;
    }
  begin_last_save(agreed.writer_is_busy);
  require_applied_steps(agreed.skip);
  return !agreed.skip;
}

/// Ends a job whose every step is skipped, as when its weights are no longer finite.
void generation_impl::require_applied_steps(bool is_skipped) {
  constexpr std::int64_t most_skipped = 256;
  auto& skipped = job_->skipped_in_a_row;
  skipped = is_skipped ? skipped + 1 : 0;
  if (skipped < most_skipped) return;
  try {
    save_before_giving_up();
  } catch (const regroup&) {  // NOLINT(bugprone-empty-catch): the job ends either way.
  }
  throw no_progress{
      fmt::format("the {} steps up to step {} were all skipped, or had a loss that is not finite",
                  skipped, step())};
}

vote_set generation_impl::vote_on_step(const step_report& report,
                                       std::optional<seconds> in_collectives) {
  const auto next = step() + 1;
  const auto& snapshots = job_->snapshot_times;
  blocked_ += time_taken([&] {
    watchdog_->bound("a snapshot's copy", [&] { await_copies(); });
    if (!snapshots.must_wait_at(next) || job_->snapshots.is_secured()) return;
    const auto patience = section("securing a snapshot", job_->setup.hang_timeout);
    job_->snapshots.await_secured();
  });
  state_watch_->before_update();
  job_->checkpoints.throw_if_layout_is_wrong();
  watchdog_->check();
  if (*job_->abandoned_generation == number_) throw regroup{"the run has been rolled back"};

  const bool save_is_due = job_->saves.is_due(next, is_coordinator());
  const step_vote flags{report.skip || !is_finite_double(report.loss.value_or(0)),
                        save_is_due,
                        job_->checkpoints.busy(),
                        job_->checkpoints.has_failed(),
                        departures_->is_wanted(),
                        steering_->proposal()};
  auto mine = vote_set::of(mesh_.rank(), flags.text());
  // Two passes over the state's memory behind one step would hold up the next.
  const bool is_taken = (save_is_due || (steps_made_ == 1 && prepares_to_save())) &&
                        job_->saves.every() > 2 && snapshots.is_on();
  mine.busy = snapshots.is_busy() || snapshots.is_early(next) ||
              (is_taken && !snapshots.must_wait_at(next));
  mine.counts = counts_for(report, in_collectives);
  if (next <= last_step_with_loss_check && report.loss) {
    count_loss(*report.loss, calls_->may_have_read_early(), role_in(mesh_), mine.counts);
  }
  auto votes = vote(round_kind::step, std::move(mine));
  clock_->begin_step();
  return votes;
}

histograms generation_impl::counts_for(const step_report& report,
                                       std::optional<seconds> in_collectives) {
  auto counts = clock_->measure(
      report, in_collectives,
      {std::exchange(blocked_, {}), std::exchange(*state_->data_wait, {}) + report.data_wait,
       job_->sections.take_times()});
  counts.insert(integrity_->digests().begin(), integrity_->digests().end());
  user_events_->add_to_vote(counts);
  return counts;
}

/// A round that ends a step, and throws if the ranks' calls in it have differed.
vote_set generation_impl::vote(round_kind kind, vote_set answer) {
  auto& calls = watchdog_->calls();
  answer.checksum = calls.checksum();
  vote_set votes;
  watchdog_->bound("the vote", [&] { votes = job_->control.round(number_, kind, answer); }, false);
  if (votes.checksum != 0) {
    check_for_mismatch(calls.recorded_calls(""));
    throw config_error{"the ranks have called different collectives late in a long step"};
  }
  calls.clear();
  calls_->clear();
  return votes;
}

void generation_impl::check_for_mismatch(const std::string& recorded_calls) {
  if (const auto mismatch = flight_recorder::find_mismatch(agree(recorded_calls)))
    throw config_error{*mismatch};
}

vote_set generation_impl::agree(const std::string& answer) {
  return job_->control.round(number_, round_kind::exchange, vote_set::of(mesh_.rank(), answer));
}

void generation_impl::record_step(const step_report& report, const vote_set& votes,
                                  const step_vote& agreed) {
  // A generation's first step includes its start-up.
  const auto took = watchdog_->lap();
  if (++steps_made_ == 1) job_->emergency_save.track(*state_, mesh_, job_->snapshot_times.is_on());
  if (steps_made_ > 1) job_->steps.note(took);
  watchdog_->progress(steps_made_ > 1 ? job_->steps.allowance(job_->setup)
                                      : job_->setup.hang_timeout);
  job_->restarts.progress(step());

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

}  // namespace stint::detail
