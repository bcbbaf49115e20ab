#include <algorithm>
#include <thread>
#include <utility>

#include <stint/elastic/detail/recovery.hpp>
#include <stint/elastic/detail/step_vote.hpp>
#include <stint/elastic/detail/watchdog.hpp>
#include <stint/job/detail/services.hpp>
#include <stint/job/detail/session.hpp>

namespace stint::detail {

session::session(const options& setup, std::shared_ptr<copier> device)
    : job_{std::make_shared<services>(setup, std::move(device))} {}

std::unique_ptr<term> session::join() {
  job_->fate->throw_if_given_up();
  job_->control.abandon(last_joined_, "it asked for a new generation");
  const auto place = job_->control.await_generation(last_joined_);
  if (!place) return nullptr;
  last_joined_ = place->generation();
  job_->futility.begin(*place->members);
  job_->events->begin_generation(*place->members, place->rank);
  return std::make_unique<term>(job_, *place);
}

void session::give_up(const std::string& cause) { job_->fate->give_up(last_joined_, cause); }

term::term(std::shared_ptr<services> job, const tenure& place)
    : job_{std::move(job)},
      place_{std::make_shared<const tenure>(place)},
      number_{place.generation()},
      mesh_{place.rank, place.members->size(), job_->setup.axes},
      watchdog_{std::make_unique<watchdog>(
          job_->setup, place.stop,
          [this](const std::string& cause) { job_->control.abandon(number_, cause); },
          [this](const std::string& cause) { give_up(cause); })} {}

// NOLINTNEXTLINE(bugprone-exception-escape): only if memory runs out.
term::~term() {
  leave();
  job_->checkpoints.await_copy();
}

bool term::is_coordinator() const { return place_->rank == place_->members->coordinator; }

std::int64_t term::step() const { return restored().at.step; }

bootstrap term::rendezvous() {
  const auto exchange = [this](const std::string& mine) {
    return job_->control.round(number_, round_kind::exchange, mine).by_rank(mesh_.size());
  };
  const auto& setup = job_->setup;
  return {.rank = mesh_.rank(),
          .size = mesh_.size(),
          .exchange = exchange,
          .host = setup.host,
          .address = job_->donations.self().ip,
          .timeout = setup.hang_timeout,
          .abort_timeout = setup.abort_timeout,
          .stop = watchdog_->stop_token(),
          .on_failure = [this](const std::string& cause) { watchdog_->fail(cause); },
          .on_fatal = std::bind_front(&last_resort::give_up, job_->fate, number_),
          .generation = setup.resize_communicators ? number_ : 0,
          .may_grow = setup.grow_communicators};
}

registration term::watch(foreign_traffic traffic) { return watchdog_->watch(std::move(traffic)); }

void term::await_device(const std::function<void()>& wait) { watchdog_->bound(wait); }

void term::throw_if_ended() const { job_->control.throw_if_ended(number_); }

void term::abandon(const std::string& cause) {
  job_->futility.note(cause);
  job_->control.abandon(number_, cause);
  watchdog_->stop();
}

void term::leave() {
  job_->control.abandon(number_, "it left the generation");
  watchdog_->stop();
}

void term::settle() {
  watchdog_->settle();
  await_device([&] {
    job_->checkpoints.await_copy();
    job_->device->synchronize();  // It also finds a device that was lost in a call of the user's.
  });
  job_->fate->throw_if_given_up();
}

void term::give_up(const std::string& cause) {
  job_->fate->give_up(number_, cause);
  leave();
}

restored_from term::restore(state_contents& whole, const std::function<void()>& initialise,
                            const direct_fetch& between_devices) {
  if (state_ != nullptr) throw config_error{"restore is called once in each generation"};
  job_->checkpoints.await_copy();
  const auto range = job_->device->trace("stint: restore");
  const auto begun = clock::now();
  const auto on_damage = [this](event news) { record(std::move(news)); };
  const load_context storage{job_->run, job_->device.get(), {}, on_damage};
  const auto source =
      recovery{job_->control, job_->donations, *place_, whole, storage, between_devices}.run(
          initialise);
  state_ = &whole;
  if (job_->setup.checkpoint_every > 0) job_->checkpoints.prepare(whole, mesh_);

  event news{"restore"};
  news.fields["step"] = step();
  news.fields["source"] = name_of(source);
  news.fields["seconds"] = elapsed_since(begun).count();
  news.fields["ranks"] = std::int64_t{mesh_.size()};
  news.fields["wanted"] = std::int64_t{job_->setup.ranks};
  if (job_->setup.peak_flops > 0) news.fields["peak_flops"] = job_->setup.peak_flops;
  record(std::move(news));
  return source;
}

bool term::commit(const std::function<void()>& update, const step_report& report) {
  auto& whole = restored();
  const version next{number_, whole.at.step + 1};
  const auto every = job_->setup.checkpoint_every;
  const bool save_is_due = every > 0 && next.step % every == 0;
  blocked_ += time_taken([&] { job_->checkpoints.await_copy(); });
  watchdog_->check();

  const step_vote mine{report.skip, save_is_due, save_is_due && job_->checkpoints.busy()};
  const auto agreed =
      step_vote::outcome(job_->control.round(number_, round_kind::step, mine.text()));
  whole.invalidate();
  if (!agreed.skip) update();
  whole.remember_small_values();
  whole.confirm(next, number_);
  job_->futility.progress();

  event news{"step", number_, {{"step", next.step}}};
  if (report.loss) news.fields["loss"] = *report.loss;
  if (report.flops > 0) news.fields["flops"] = report.flops;
  if (agreed.skip) news.fields["status"] = "skipped";
  if (blocked_ > seconds{1e-4}) news.fields["blocked_s"] = blocked_.count();
  blocked_ = {};
  record(std::move(news));

  if (agreed.save && agreed.writer_is_busy) {
    record(
        {"checkpoint", number_, {{"step", next.step}, {"status", "skipped"}, {"blocked_s", 0.0}}});
  } else if (agreed.save) {
    blocked_ = time_taken([&] { job_->checkpoints.save(whole, mesh_, next); });
    saved_step_ = next.step;
  }
  return !agreed.skip;
}

void term::record(event news) {
  news.generation = number_;
  job_->events->record_once(*place_->members, place_->rank, std::move(news));
}

void term::finish() {
  watchdog_->check();
  const auto blocked = time_taken([&] { save_final_step(); });
  record({"finish", number_, {{"step", step()}, {"blocked_s", blocked.count()}}});
  job_->events->flush();
  job_->control.round(number_, round_kind::finish, "finish");
  job_->control.await_finish();
}

state_contents& term::restored() const {
  if (state_ == nullptr) throw config_error{"call restore first in each generation"};
  return *state_;
}

std::vector<std::string> term::poll(const std::string& answer) {
  return job_->control.round(number_, round_kind::exchange, answer).distinct();
}

/// Also waits for a periodic save that is still being written.
void term::save_final_step() {
  auto& whole = restored();
  const auto failure_of_any_write = [&] {
    try {
      job_->checkpoints.flush();
    } catch (const error& problem) {
      return poll(problem.what()).back();
    }
    return poll("").back();
  };
  const auto is_durable = [&] {
    const auto all =
        is_coordinator() ? list_checkpoints(job_->run) : std::vector<checkpoint_info>{};
    const bool found = std::ranges::any_of(all, [&](const auto& each) {
      return each.at.step == whole.at.step && each.at.generation >= whole.at.generation;
    });
    return poll(found ? "durable" : "").back() == "durable";
  };

  auto failure = failure_of_any_write();
  if (!job_->setup.checkpoint_at_finish || is_durable()) return;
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
