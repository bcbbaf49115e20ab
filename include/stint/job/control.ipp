#pragma once

#include <fmt/core.h>

#include <atomic>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include <stint/checkpoint/catalog.hpp>
#include <stint/control/detail/remote_job.hpp>
#include <stint/elastic/detail/watchdog/dump_files.hpp>
#include <stint/job/control.hpp>
#include <stint/store/detail/in_parallel.hpp>

namespace stint {
namespace detail {

inline constexpr seconds order_poll{0.02};
/// An order lapses that long after its sender last asked, so an interrupted one has no late effect.
inline constexpr seconds order_patience{2};

inline order new_order(order_kind kind) {
  const auto user =
      environment::of_process().text("USER").value_or("uid " + std::to_string(::getuid()));
  return {kind, random_bits(), user + "@" + host_name()};
}

inline error timed_out(const order_status& status) {
  if (status.now == order_status::stage::waiting) {
    return error{"no commit took the order up in time, and it lapses; try `dump`"};
  }
  if (status.now == order_status::stage::proposed) {
    return error{"the job has taken the order up, and may still carry it out; see `stint status`"};
  }
  return error{fmt::format("step {} is still being written", status.step)};
}

/// The step at which it was done. Nothing if the bearer goes, or after a second: a change of
/// coordinator can leave that process without a rank.
inline std::optional<std::int64_t> press(remote_job& job, const process& bearer, order wish,
                                         instant deadline) try {
  using stage = order_status::stage;
  for (const auto again = deadline_after(seconds{1}); clock::now() < again;) {
    wish.patience = std::min(seconds{deadline - clock::now()}, order_patience).count();
    const auto status = unpack<order_status>(job.ask(bearer, wish, seconds{10}));
    if (status.now == stage::done) return status.step;
    if (status.now == stage::refused) throw config_error{status.cause};
    if (status.now == stage::failed) {
      throw error{fmt::format("the save of step {} failed; {}", status.step, status.cause)};
    }
    if (wish.patience <= 0) throw timed_out(status);
    std::this_thread::sleep_for(order_poll);
  }
  return std::nullopt;
} catch (const regroup&) {
  return std::nullopt;
}

/// The step at which it was done. Nothing if the job is not running, or ends first.
inline std::optional<std::int64_t> see_through(remote_job& job, const order& wish,
                                               instant deadline) {
  const auto receipt = [&] { return job.book().step_when_done(wish.id); };
  try {
    while (const auto bearer = job.find_coordinator()) {
      // The last bearer may have done it and gone while its successor was looked up.
      if (receipt()) break;
      if (const auto step = press(job, *bearer, wish, deadline)) return step;
      if (receipt()) break;
    }
  } catch (const config_error&) {
    if (!receipt()) throw;
  }
  return receipt();
}

/// The same, but it goes on with new processes if a launcher replaces them all.
inline std::optional<std::int64_t> see_through_restarts(remote_job& job, const order& wish,
                                                        instant deadline) {
  auto step = see_through(job, wish, deadline);
  while (!step && job.await_restart(deadline)) step = see_through(job, wish, deadline);
  return step;
}

inline std::int64_t require_done(remote_job& job, const order& wish) {
  if (const auto step = see_through_restarts(job, wish, job.deadline())) return *step;
  throw job.not_running();
}

inline void require_host(const member_list& sealed, const std::string& host) {
  std::set<std::string> hosts;
  for (const auto& each : sealed.members) hosts.insert(each.who.host);
  for (const auto& each : sealed.spares) hosts.insert(each.host);
  if (hosts.contains(host)) return;
  throw config_error{fmt::format("the job has no process on '{}'; it has some on {}", host,
                                 name_some({hosts.begin(), hosts.end()}, 16))};
}

}  // namespace detail

job_control::job_control(const options& setup, seconds timeout)
    : job_{std::make_shared<detail::remote_job>(setup, timeout)} {}

job_control::run_status job_control::status() {
  if (job_->newest_generation() == 0) throw job_->not_running();
  const bool is_alive = job_->shows_life();
  const auto now = job_->look();
  const auto sealed = job_->members();
  run_status found{is_alive ? "running" : "interrupted", sealed.generation};
  if (now.finished && !is_alive) {
    found.state = job_->book().was_preempted(now.sealed) ? "preempted" : "finished";
  }
  for (int rank = 0; rank < sealed.size(); ++rank) found.members.push_back(sealed.describe(rank));
  found.spares = static_cast<int>(sealed.spares.size());
  found.quarantined = job_->book().quarantined();
  return found;
}

std::int64_t job_control::save() {
  job_->require_running();
  return require_done(*job_, new_order(detail::order_kind::save));
}

std::int64_t job_control::stop() {
  job_->require_running();
  const auto deadline = job_->deadline();
  // A job can finish between two questions.
  const auto step = see_through_restarts(*job_, new_order(detail::order_kind::stop), deadline);
  auto last_alive = detail::clock::now();
  for (auto now = job_->look(); !now.finished; now = job_->look()) {
    if (!detail::remote_job::has_ended(now)) last_alive = detail::clock::now();
    if (!step || detail::elapsed_since(last_alive) > detail::remote_job::restart_limit(now)) {
      throw error{"the job's processes died before it had finished, and were not replaced"};
    }
    if (detail::clock::now() > deadline) throw error{"the job is stopping, but has yet to finish"};
    std::this_thread::sleep_for(5 * detail::order_poll);
  }
  return step ? *step : detail::last_logged_step(job_->run()).value_or(version{}).step;
}

std::int64_t job_control::evict(const std::string& host) {
  job_->require_running();
  detail::require_host(job_->members(), host);
  auto wish = new_order(detail::order_kind::evict);
  wish.host = host;
  return require_done(*job_, wish);
}

void job_control::unquarantine(const std::string& host) {
  job_->find_coordinator();
  if (!job_->book().is_quarantined(host)) {
    const auto others = job_->book().quarantined();
    throw config_error{
        "'" + host + "' is not in quarantine" +
        (others.empty() ? "" : "; these nodes are: " + detail::name_some(others, 16))};
  }
  auto wish = detail::new_order({});
  wish.host = host;
  job_->book().release(host);
  job_->log(command_event("unquarantine", wish, job_->newest_generation(), -1));
}

void job_control::roll_back(std::int64_t step, flat_range skip, bool is_surely_stopped) {
  if (job_->newest_generation() == 0 && !is_surely_stopped) {
    throw config_error{
        job_->run().locate("") +
        " has no record of a generation, so its job may be running elsewhere; give the run "
        "directory and its --rendezvous, or --stopped if no job uses these checkpoints"};
  }
  auto wish = new_order(detail::order_kind::roll_back);
  wish.step = step;
  wish.skip = skip;
  for (auto newest = job_->newest_generation(); !see_through(*job_, wish, job_->deadline());) {
    const auto store = job_->checkpoints();
    auto past = detail::history::of(store);
    const auto through = std::max(newest, next_generation(store) - 1);
    auto point = plan_rollback(store, past, through, step, skip);
    const auto damage = verify_checkpoint(store, detail::checkpoint_key(point.to));
    if (!damage.empty()) throw config_error{damage.front()};
    job_->book().record_rollback(store, past, std::move(point));
    job_->log(command_event("rollback", wish, through, step));
    // A job that has started meanwhile may have missed it.
    if (const auto now = job_->newest_generation(); std::exchange(newest, now) == now) return;
  }
}

job_control::saved_dump job_control::dump() {
  using namespace detail;
  if (detail::remote_job::has_ended(job_->look())) throw job_->not_running();
  const auto sealed = job_->members();
  if (sealed.size() == 0) throw config_error{"the job has yet to form its first generation"};
  std::vector<rank_dump> ranks(sealed.members.size());
  std::atomic<bool> has_answer = false;
  job_->connect();
  in_parallel(ranks.size(), 64, [&](std::size_t rank) {
    const auto& who = sealed.members[rank].who;
    try {
      ranks[rank] = unpack<rank_dump>(job_->ask(who, {order_kind::dump}, seconds{5}));
      has_answer = true;
    } catch (const regroup&) {
      ranks[rank] = {0, who.host, who.mark.pid, -1, "no answer: frozen, cut off or dead"};
    }
    ranks[rank].rank = static_cast<int>(rank);
  });
  if (!has_answer) job_->require_running();

  const auto occasion = fmt::format("{:.0f}", 1000 * unix_time());
  const dump_folder folder{job_->run(), sealed.generation, occasion};
  in_parallel(ranks.size(), 16, [&](std::size_t rank) { folder.write(ranks[rank]); });
  folder.summarise(ranks);
  auto news = command_event("dump", new_order({}), sealed.generation, -1);
  news.fields["path"] = folder.path();
  job_->log(news);
  return {folder.path(), std::move(ranks)};
}

}  // namespace stint
