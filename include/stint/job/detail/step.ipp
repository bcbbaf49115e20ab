#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include <stint/elastic/detail/recovery/undoable_update.hpp>
#include <stint/job/detail/generation_impl.hpp>
#include <stint/job/detail/job_member.hpp>

// The order of a generation's three collective calls: restore, commit and finish.
namespace stint::detail {

restored_from generation_impl::restore(state_contents& whole,
                                       const std::function<void()>& initialise,
                                       const direct_fetch& between_devices) {
  auto& gen = *gen_;
  auto& job = member_->context;
  if (gen.restored != nullptr) throw config_error{"restore is called once in each generation"};
  const auto range = job.device->trace("stint: restore");
  const auto begun = clock::now();
  gen.activity.note_progress();
  release_state();
  job.saves.await_snapshot();
  member_->samples.invalidate_if_changed(job.live_state() == &whole ? &whole : nullptr);
  if (job.last_mesh && job.live_state() == &whole)
    require_new_layout(whole, *job.last_mesh, gen.mesh());
  const int generations_without_step = share_progress();

  restore_attempt attempt{gen, whole, initialise, between_devices};
  attempt.markers = from_coordinator(gen.ranks(), "the markers", [&] {
    auto markers = job.markers.all();
    job.timeline.refresh(markers);
    return markers;
  });
  for (auto* each : member_->builtins) each->before_restore(attempt);
  const auto source = attempt.run();

  const bool is_launch =
      source == restored_from::initial_values || source == restored_from::checkpoint;
  gen.restored = &whole;
  state_watch_ = std::make_unique<state_watch>(gen, *calls_, member_->samples,
                                               is_launch && job.last_restored_in == 0);
  job.note_restored(whole);
  // The library's agreements come before the wait of a rank that is being healed.
  const auto comes_first = [&](component& each) {
    return is_builtin(each) || !gen.healing.is_under_way();
  };
  run_hooks([&](component& each) { comes_first(each) ? each.after_restore(gen, source) : void(); });
  gen.healing.fetch(whole);
  run_hooks([&](component& each) { comes_first(each) ? void() : each.after_restore(gen, source); });
  job.last_restored_in = gen.number();
  job.last_mesh = gen.mesh();
  log({"restore",
       0,
       {{"source", name_of(source)},
        {"seconds", elapsed_since(begun).count()},
        {"ranks", std::int64_t{gen.view.size}},
        {"wanted", std::int64_t{job.rules.ranks}}}},
      step_vote{});
  gen.activity.note_progress();
  gen.step_begun = clock::now();
  // A death and a replacement take two generations, so this is more than one fault.
  if (generations_without_step >= 4 && job.saves.checkpoints != nullptr)
    job.saves.checkpoints->save_before_giving_up(gen);
  return source;
}

/// Tells newcomers how the run stands. Gives the most generations that any rank has seen without a
/// step.
int generation_impl::share_progress() {
  auto& job = member_->context;
  int without_step = job.restarts.generations_without_step();
  const std::pair mine{std::pair{job.stopping, job.batch.axis},
                       std::pair{member_->skipped.in_a_row, without_step}};
  for (const auto& [course, counts] : gen_->ranks().distinct("the run's progress", mine)) {
    job.stop(course.first);
    job.batch.axis = std::max(job.batch.axis, course.second);
    member_->skipped.in_a_row = std::max(member_->skipped.in_a_row, counts.first);
    without_step = std::max(without_step, counts.second);
  }
  return without_step;
}

bool generation_impl::commit(const communicating* early, const std::function<void()>& wait,
                             const std::function<void()>& update, const step_report& report,
                             const std::optional<stream_times>& times) {
  const bool applies = decide(early, wait, report, times);
  if (applies) {
    gen_->in_plain_update = std::this_thread::get_id();
    const scope_exit end{[&] { gen_->in_plain_update = std::thread::id{}; }};
    update();
  }
  end_commit(report);
  return applies;
}

bool generation_impl::begin_commit(const step_report& report,
                                   const std::optional<stream_times>& times) {
  if (!member_->setup.restart_processes)
    throw config_error{"begin_commit needs restart_processes; use `commit` instead"};
  return decide(nullptr, {}, report, times);
}

/// Answering at all says that this rank's collectives have succeeded.
bool generation_impl::decide(const communicating* early, const std::function<void()>& wait,
                             const step_report& report, const std::optional<stream_times>& times) {
  auto& gen = current();
  if (decided_) throw config_error{"a commit is under way already"};
  complete_healing();
  gen.blocked +=
      time_taken([&] { gen.activity.wait_for("a snapshot's copy", [&] { release_state(); }); });
  gen.on_stream = times;
  step_vote mine{gen.view.rank()};
  mine.raise(step_vote::skip, report.skip || !is_finite_double(report.loss.value_or(0)));
  state_watch_->before_vote(report, mine);
  gen.traffic.check();
  run_hooks([&](component& each) { each.before_vote(gen, report, mine); });
  const auto updating =
      early == nullptr
          ? seconds{}
          : undoable_update{gen, member_->undo, *calls_, member_->samples}.run(
                *early, mine, [&](step_vote& first) { return vote(round_kind::exchange, first); },
                [&] { close_step("commit", wait); });
  gen.program_events.add_to(mine);
  const auto all = vote(round_kind::step, mine);
  gen.step_begun = clock::now() - std::chrono::duration_cast<clock::duration>(updating);
  state_watch_->after_vote(all);
  for (auto* each : member_->builtins) each->after_vote(gen, all);
  member_->undo.keep();
  gen.state().invalidate();  // Until the update is complete, it is no source for anybody.
  return !decided_.emplace(std::move(mine), all).second.is_raised(step_vote::skip);
}

void generation_impl::end_commit(const step_report& report) {
  if (!decided_) throw config_error{"end_commit comes after begin_commit"};
  auto& gen = *gen_;
  auto& job = member_->context;
  auto& whole = gen.state();
  const auto votes = *std::exchange(decided_, std::nullopt);
  const auto& all = votes.second;
  const bool is_skipped = all.is_raised(step_vote::skip);
  const version next{gen.number(), gen.step() + 1};
  whole.remember_small_values();
  whole.confirm(next, gen.number());
  ++gen.steps_made;
  gen.activity.note_progress();
  job.restarts.progress(next.step);
  member_->membership.note_step(next.step);
  if (all.is_raised(step_vote::stop)) job.stop(stop_reason::stopped);

  event news{"step"};
  if (report.loss) news.fields["loss"] = *report.loss;
  if (report.flops > 0) news.fields["flops"] = report.flops;
  if (is_skipped) news.fields["status"] = "skipped";
  if (all.raw().spares > 0) news.fields["spares"] = std::int64_t{all.raw().spares};
  const committed_step step{report, votes.first, all, gen.activity.lap()};
  job.batch.last_step = step.duration;
  log(std::move(news), all);
  state_watch_->after_update();

  // The step counts, so it is the next call that throws `regroup`. Even a verdict that has ended
  // the generation must get its snapshot and its save, unless one of the library's components
  // objects.
  until_regroup([&] { gen.program_events.log_missing(all); });
  until_regroup([&] {
    run_hooks([&](component& each) {
      const auto hook = [&] { each.after_update(gen, step); };
      is_builtin(each) ? hook() : until_regroup(hook);
    });
    if (job.saves.checkpoints != nullptr) job.saves.checkpoints->save_if_last(gen, all);
    member_->skipped.count(gen, is_skipped);
  });
}

void generation_impl::undo_commit(const std::function<void()>& synchronize) {
  auto& undo = member_->undo;
  const scope_exit forget{[&] { undo.forget(); }};
  try {
    throw;
  } catch (const fatal_error&) {
    return;
  } catch (const regroup&) {  // NOLINT(bugprone-empty-catch): the stream must be idle after it.
  } catch (...) {
    if (!undo.has_begun()) return;
    has_users_code_thrown_ = undo.is_writing();
  }
  await_device([&] { synchronize(), undo.revert(); });
}

void generation_impl::until_regroup(const std::function<void()>& action) try {
  action();
} catch (const regroup& problem) {
  abandon(problem.what());
}

void generation_impl::run_hooks(const std::function<void(component&)>& hook) {
  for (const auto& each : member_->context.components) try {
      hook(*each);
    } catch (...) {
      has_users_code_thrown_ = !is_builtin(*each);
      throw;
    }
}

/// The round that ends a step. It throws if the ranks' calls in the step have differed.
step_vote generation_impl::vote(round_kind kind, step_vote& mine) {
  auto& calls = gen_->activity.calls();
  mine.raw().checksum = calls.checksum();
  step_vote all;
  gen_->activity.wait_for(
      "the vote", [&] { all.raw() = gen_->ranks().round("the end of a step", mine.raw(), kind); },
      false);
  if (all.raw().checksum != 0) calls.explain_mismatch(gen_->ranks());
  calls.clear();
  calls_->clear();
  return all;
}

void generation_impl::finish() {
  auto& gen = current();
  auto& job = member_->context;
  if (decided_) throw config_error{"the last begin_commit has had no end_commit"};
  gen.traffic.check();
  complete_healing();
  member_->skipped.require_any_applied(gen.step());
  require_memory_in_place(gen.state());
  step_vote mine{gen.view.rank()};
  gen.program_events.add_to(mine);
  const auto all = vote(round_kind::exchange, mine);

  const auto section = gen.saving_section("the last checkpoint");
  gen.program_events.log_missing(all);
  run_hooks([&](component& each) { each.finish(gen); });
  event news{"finish"};
  if (is_stopping()) news.fields["status"] = is_preempted() ? "preempted" : "stopped";
  log(std::move(news), step_vote{});
  job.events->flush();

  gen.ranks().round("the finish", {}, round_kind::finish);
  member_->membership.await_finish();
  member_->has_finished = !is_preempted();
  if (job.saves.snapshots != nullptr) job.saves.snapshots->discard();
}

void generation_impl::throw_if_preempted() const {
  if (!is_preempted()) return;
  throw preempted{fmt::format("preempted after step {}, which {}", gen_->step(),
                              member_->context.saves.checkpoints != nullptr
                                  ? "is saved; the same command resumes the job"
                                  : "a job without checkpointing cannot save")};
}

void generation_impl::log(event news, const step_vote& vote) const {
  news.fields["step"] = gen_->step();
  for (const auto& each : member_->context.components) each->annotate(news, vote);
  gen_->announce(std::move(news));
}

void generation_impl::complete_healing() {
  if (!gen_->healing.is_under_way()) return;
  gen_->traffic.check();
  const auto complete = [&] { gen_->healing.complete(gen_->ranks(), gen_->state()); };
  gen_->activity.wait_for("the healing", complete, false);
}

void generation_impl::release_state() const noexcept {
  for (const auto& each : member_->context.components) each->release_state();
}

}  // namespace stint::detail
