#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <stint/elastic/detail/groups/group_plan.hpp>
#include <stint/job/detail/generation_impl.hpp>
#include <stint/job/detail/job_member.hpp>

// How a generation connects and ends, and the calls that it passes on to a component.
namespace stint::detail {

generation_impl::generation_impl(std::shared_ptr<job_member> member, const generation_view& view)
    : member_{std::move(member)},
      gen_{std::make_unique<generation_state>(
          std::shared_ptr<job_context>{member_, &member_->context}, view,
          std::make_unique<protocol_link>(member_->membership, view), member_->membership.self())} {
  for (auto* each : member_->builtins) each->after_join(*gen_);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if memory runs out.
generation_impl::~generation_impl() {
  leave();
  release_state();
}

generation_context& generation_impl::context() const { return *gen_; }
const topology::host& generation_impl::machine() const { return gen_->job->self.machine; }
bool generation_impl::is_stopping() const { return gen_->job->is_stopping(); }
bool generation_impl::is_preempted() const { return gen_->job->stopping == stop_reason::preempted; }
void generation_impl::announce(event news) { gen_->announce(std::move(news)); }
registration generation_impl::watch(foreign_traffic traffic) {
  return gen_->traffic.watch(std::move(traffic));
}

generation_state& generation_impl::current() const {
  if (member_->last_joined != gen_->number()) throw regroup{"the generation is over"};
  gen_->state();
  return *gen_;
}

bootstrap generation_impl::rendezvous() {
  const auto& setup = member_->setup;
  const auto& job = member_->context;
  const auto& ranks = gen_->mesh();
  return {.rank = ranks.rank(),
          .size = ranks.size(),
          .exchange =
              [this](const std::string& mine) { return gen_->ranks().gather("connecting", mine); },
          .host = job.self.host(),
          .domain = job.self.neighbourhood(),
          .address = job.rpc.self().ip,
          .timeout = seconds{1e8},  // The watchdog decides.
          .abort_timeout = setup.abort_timeout,
          .stop = gen_->traffic.stop_token(),
          .on_failure = [this](const std::string& cause) { gen_->traffic.fail(cause); },
          .on_fatal = std::bind_front(&fatal_handler::give_up, job.fatal, gen_->number()),
          .on_stranger = member_->on_stranger,
          .generation = setup.resize_communicators || setup.grow_communicators ? gen_->number() : 0,
          .may_grow = setup.grow_communicators,
          .keeps_groups = setup.keep_groups,
          .splits = plan_groups(ranks, setup.groups),
          .tune_nccl = false,  // The job has seen to that, before it started its threads.
          .settings = settings_for(world_name, setup.groups),
          .keeps_to_ring = gen_->view.links.is_any_avoided};
}

bool generation_impl::steps_remain(std::int64_t total) {
  if (total > 0 && state_watch_) state_watch_->between_steps();
  throw_if_over();
  const auto step = gen_->step();
  // A total that rises once it is reached is an epoch's end, and those say nothing of the run's.
  has_epochs_ = has_epochs_ || (step == gen_->last_step && total > step);
  if (step < total) gen_->last_step = has_epochs_ ? -1 : total;
  if (step < total && !is_stopping()) return gen_->activity.begin_step(), true;
  complete_healing();
  await_device([&] { release_state(); });  // The code after the loop may change the tensors.
  if (total > 0) await_device([&] { state_watch_->after_loop(); });
  return false;
}

void generation_impl::throw_if_over() const { member_->membership.throw_if_ended(gen_->number()); }

position generation_impl::batch_share(const std::string& axis) { return gen_->batch_share(axis); }

void generation_impl::close_step(const char* with, const std::function<void()>& wait) {
  if (!gen_->traffic.is_stopped()) gen_->activity.calls().close_with(with);
  await_device(wait);
}

registration generation_impl::timed_section(const std::string& name, seconds limit) {
  if (!is_finite_double(limit.count()) || limit <= seconds{0} || limit > seconds{1e8}) {
    throw config_error{"the section '" + name +
                       "' needs a limit of more than 0 s and at most 1e8 s"};
  }
  const auto section = std::make_shared<registration>(gen_->section(name, limit));
  return registration{
      [section, stop_timing = gen_->job->sections.start_timing(name)] { stop_timing(); }};
}

void generation_impl::cross_check(const_view result) {
  gen_->job->require<corruption_service>("cross_check", "corruption")
      .cross_check(current(), result);
}

bool generation_impl::blame_non_finite(position share,
                                       const std::function<bool(position)>& is_finite) {
  auto& corruption = gen_->job->require<corruption_service>("blame_non_finite", "corruption");
  const auto section = timed_section("blaming a gradient", gen_->job->rules.hang_timeout);
  return corruption.blame_non_finite(current(), share, is_finite);
}

std::vector<std::int64_t> generation_impl::checkpoint_steps() {
  return from_coordinator(current().ranks(), "the checkpoints' steps", [&] {
    std::vector<std::int64_t> steps;
    for (const auto at : gen_->job->timeline.checkpoints()) steps.push_back(at.step);
    return steps;
  });
}

std::string generation_impl::roll_back(std::int64_t step, flat_range skip) {
  auto& commands = gen_->job->require<rollback_service>("roll_back", "commands");
  const auto section = current().section("a rollback", gen_->job->rules.hang_timeout + seconds{10});
  complete_healing();
  release_state();
  if (auto refusal = commands.roll_back(*gen_, step, skip); !refusal.empty()) return refusal;
  const auto cause = fmt::format("the program rolled back to step {}", step);
  gen_->job->restarts.note(cause);
  throw regroup{cause};
}

void generation_impl::leave() { gen_->leave(); }

bool generation_impl::end_for_exception() {
  try {
    throw;
  } catch (const fatal_error& fatal) {
    gen_->give_up(fatal.what());
    return false;
  } catch (const regroup& fault) {
    restart_if_asked(fault.what());
    abandon(fault.what());
  } catch (const std::exception& other) {
    if (dynamic_cast<const config_error*>(&other) != nullptr) member_->has_refused = true;
    abandon(other.what());
  } catch (...) {
    abandon("an exception of the program's");
  }
  return true;
}

void generation_impl::abandon(const std::string& cause) {
  was_abandoned_ = true;
  const auto end = gen_->link->end();  // It says more than the abort that followed it.
  gen_->job->restarts.note(end ? end->cause : cause);
  gen_->leave(cause);
}

void generation_impl::settle() {
  gen_->traffic.await_aborts();
  await_device([&] {
    release_state();
    gen_->job->device->synchronize();  // It also finds a device that a call of the user's has lost.
  });
}

void generation_impl::await_device(const std::function<void()>& wait) {
  gen_->activity.wait_for("the step's work on the device", wait);
  gen_->job->fatal->throw_if_given_up();
}

void generation_impl::restart_if_asked(const std::string& cause) {
  if (!member_->setup.restart_processes) return;
  auto& link = *gen_->link;
  link.mark_responsive();
  // A broken collective is often the echo of a death, which the control tree is about to name.
  if (!link.end()) std::this_thread::sleep_for(seconds{0.1});
  link.abandon(fault_kind::reported, cause);
  member_->membership.await_end(gen_->number());
  const auto end = link.end().value_or(fault{});
  if (end.kind != fault_kind::none) member_->membership.await_finish();
  gen_->job->saves.await_snapshot();
  gen_->give_up("restarting; " + end.cause);
  gen_->job->fatal->throw_if_given_up();
}

/// An error of the library's may have found the state unsound, so nothing is saved after one.
void generation_impl::save_before_unwinding(bool ends_job) noexcept try {
  auto* checkpoints = gen_->job->saves.checkpoints;
  const bool is_programs_own = !was_abandoned_ || has_users_code_thrown_;
  if (checkpoints == nullptr || !is_programs_own || gen_->job->live_state() != &current().state())
    return;
  member_->samples.invalidate_if_changed(&gen_->state());
  checkpoints->save_before_unwinding(*gen_, ends_job);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the program's says more.
}

}  // namespace stint::detail
