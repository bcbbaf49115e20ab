// How a generation begins, is watched and ends.
#include <fmt/core.h>
#include <thread>
#include <utility>

#include <stint/control/detail/command_executor.hpp>
#include <stint/control/detail/drain.hpp>
#include <stint/core/half.hpp>
#include <stint/elastic/detail/events/user_events.hpp>
#include <stint/elastic/detail/watchdog/watchdog.hpp>
#include <stint/health/detail/corruption_detector.hpp>
#include <stint/job/detail/generation_impl.hpp>
#include <stint/job/detail/services.hpp>

namespace stint::detail {

generation_impl::generation_impl(std::shared_ptr<services> job, const generation_view& place)
    : job_{std::move(job)},
      place_{std::make_shared<const generation_view>(place)},
      number_{place.generation},
      mesh_{place.rank(), place.size, job_->setup.axes, job_->setup.overlays},
      steering_{std::make_unique<command_executor>(*job_, place)},
      departures_{std::make_unique<drain_policy>(*job_, place)},
      integrity_{std::make_unique<corruption_detector>(*job_, place, mesh_)},
      clock_{std::make_unique<step_clock>(mesh_, job_->setup.health.straggler_factor)},
      user_events_{std::make_unique<user_events>(*job_->events, assembly{job_->control, place})},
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
generation_impl::~generation_impl() {
  conclude_dump();
  job_->observer.forget(number_);
  leave();
  await_copies();
  if (std::uncaught_exceptions() > 0) await_last_save();
  if (job_->control.has_ended(number_) && job_->control.last_fault().kind == fault_kind::stalled) {
    job_->recorded_calls =
        watchdog_->calls().recorded_calls(fmt::format("{}/{}", number_, steps_made_));
  }
}

void generation_impl::conclude_dump() {
  auto& control = job_->control;
  const bool is_stall =
      control.has_ended(number_) && control.last_fault().kind == fault_kind::stalled;
  job_->observer.conclude(*place_, is_stall);
}

bool generation_impl::is_stopping() const { return job_->is_stopping; }

bool generation_impl::is_preempted() const { return job_->is_preempted; }

void generation_impl::cross_check(const_view result) { integrity_->cross_check(result, step()); }

bool generation_impl::blame_non_finite(position share,
                                       const std::function<bool(position)>& is_finite) {
  const auto patience = timed_section("blaming a gradient", job_->setup.hang_timeout);
  return integrity_->blame_non_finite(share, is_finite, step());
}

std::vector<std::int64_t> generation_impl::checkpoint_steps() {
  restored();
  return steering_->checkpoint_steps();
}

std::string generation_impl::roll_back(std::int64_t step, flat_range skip) {
  restored();
  const auto patience = section("a rollback", job_->setup.hang_timeout + seconds{10});
  await_copies();
  if (auto refusal = steering_->roll_back_from_code(step, skip); !refusal.empty()) return refusal;
  const auto cause = fmt::format("the program rolled back to step {}", step);
  job_->restarts.note(cause);
  throw regroup{cause};
}

bool generation_impl::is_coordinator() const { return place_->is_coordinator(); }

std::int64_t generation_impl::step() const { return restored().at.step; }

bool generation_impl::steps_remain(std::int64_t total) {
  // A total that rises once it is reached is an epoch's end, and those say nothing of the run's.
  has_epochs_ = has_epochs_ || (step() == last_step_ && total > last_step_);
  if (step() < total) last_step_ = has_epochs_ ? -1 : total;
  if (total > 0) state_watch_->between_steps();
  return step() < total && !is_stopping();
}

const topology::host& generation_impl::machine() const { return job_->home.machine; }

bootstrap generation_impl::rendezvous() {
  const auto exchange = [this](const std::string& mine) {
    return agree(mine).by_rank(mesh_.size());
  };
  const auto& setup = job_->setup;
  std::vector<planned_split> groups;
  for (const auto& [name, size] : mesh_.axes()) {
    if (size == mesh_.size()) continue;
    groups.push_back(
        {name, mesh_.across_others({name}).index, mesh_.along(name), is_of_model(mesh_, name)});
  }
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
          .on_fatal = std::bind_front(&fatal_handler::give_up, job_->fate, number_),
          .on_stranger = job_->on_stranger(),
          .generation = setup.resize_communicators || setup.grow_communicators ? number_ : 0,
          .may_grow = setup.grow_communicators,
          .splits = std::move(groups),
          .tune_nccl = false};  // The job has seen to that, before it started its threads.
}

registration generation_impl::watch(foreign_traffic traffic) {
  return watchdog_->watch(std::move(traffic));
}

registration generation_impl::timed_section(const std::string& name, seconds limit) {
  if (!is_finite_double(limit.count()) || limit <= seconds{0} || limit > seconds{1e8}) {
    throw config_error{"the section '" + name +
                       "' needs a limit of more than 0 s and at most 1e8 s"};
  }
  const auto patience = std::make_shared<registration>(section(name, limit));
  return registration{
      [patience, stop_timing = job_->sections.start_timing(name)] { stop_timing(); }};
}

registration generation_impl::section(const std::string& name, seconds limit) {
  return registration{
      [job = job_, entry = job_->sections.begin(name, limit)] { job->sections.end(entry); }};
}

std::function<void(const call&)> generation_impl::audit(const std::string& axis) {
  auto& log = axis.empty() ? watchdog_->calls().add("the world", 0, {mesh_.rank(), mesh_.size()})
                           : watchdog_->calls().add(axis, mesh_.across_others({axis}).index,
                                                    mesh_.along(axis));
  // After an abort, garbage can lead a rank to other calls.
  return [&log, calls = calls_, stop = watchdog_->stop_token()](const call& request) {
    calls->note(request);
    if (!stop.stop_requested()) log.note(request);
  };
}

void generation_impl::probe_with(std::function<std::optional<std::string>()> probe) {
  watchdog_->probe_with(std::move(probe));
}

void generation_impl::close_step(const char* with, const std::function<void()>& wait) {
  if (!watchdog_->stop_token().stop_requested()) watchdog_->calls().close_with(with);
  watchdog_->bound("the step's work on the device", wait);
}

void generation_impl::throw_if_ended() const { job_->control.throw_if_ended(number_); }

void generation_impl::abandon(const std::string& cause) {
  was_abandoned_ = true;
  // What ended the generation says more than the abort that followed.
  const bool has_ended = job_->control.has_ended(number_);
  job_->restarts.note(has_ended ? job_->control.last_fault().cause : cause);
  job_->control.mark_responsive(number_);
  job_->control.abandon(number_, fault_kind::reported, cause);
  watchdog_->stop();
}

void generation_impl::leave() {
  job_->control.mark_responsive(number_);
  job_->control.abandon(number_, fault_kind::reported, "it left the generation");
  watchdog_->stop();
}

void generation_impl::settle() {
  watchdog_->settle();
  drain([&] {
    await_copies();
    job_->device->synchronize();  // It also finds a device that was lost in a call of the user's.
  });
}

void generation_impl::drain(const std::function<void()>& wait) {
  watchdog_->bound("the step's work on the device", wait);
  job_->fate->throw_if_given_up();
}

void generation_impl::give_up(const std::string& cause) {
  job_->fate->give_up(number_, cause);
  leave();
}

void generation_impl::restart_if_asked(const std::string& cause) {
  if (!job_->setup.restart_processes) return;
  job_->control.mark_responsive(number_);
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

void generation_impl::record_for_user(event news) { user_events_->record(std::move(news)); }

void generation_impl::record(event news) {
  news.generation = number_;
  job_->events->record_once(*place_, std::move(news));
}

}  // namespace stint::detail
