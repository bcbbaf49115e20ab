#include <fmt/core.h>

#include <atomic>
#include <string>
#include <thread>

#include <stint/checkpoint/catalog.hpp>
#include <stint/control/detail/command_sender.hpp>
#include <stint/elastic/detail/timeline.hpp>
#include <stint/elastic/detail/watchdog/dump_files.hpp>
#include <stint/health/detail/quarantine.hpp>
#include <stint/job/control.hpp>
#include <stint/store/detail/in_parallel.hpp>

namespace stint {

job_control::job_control(const options& setup, seconds timeout)
    : job_{std::make_shared<detail::remote_job>(setup, timeout)} {}

job_control::run_status job_control::status() {
  if (job_->newest_generation() == 0) throw job_->not_running();
  const bool is_alive = job_->shows_life();
  const auto now = job_->look();
  const auto sealed = job_->members();
  run_status found{is_alive ? "running" : "interrupted", sealed.generation};
  if (now.finished && !is_alive) {
    found.state = detail::was_preempted(job_->markers(), now.sealed) ? "preempted" : "finished";
  }
  for (int rank = 0; rank < sealed.size(); ++rank) found.members.push_back(sealed.describe(rank));
  found.spares = static_cast<int>(sealed.spares.size());
  found.quarantined = detail::quarantine{job_->markers()}.nodes();
  return found;
}

std::int64_t job_control::save() {
  job_->require_running();
  detail::command_sender sender{*job_, new_command(detail::command_kind::save)};
  if (const auto step = sender.send_through_restarts()) return *step;
  throw job_->not_running();
}

std::int64_t job_control::stop() {
  job_->require_running();
  const auto deadline = job_->deadline();
  // A job can finish between two questions.
  const auto step = detail::command_sender{*job_, new_command(detail::command_kind::stop)}
                        .send_through_restarts();
  auto last_alive = detail::clock::now();
  for (auto now = job_->look(); !now.finished; now = job_->look()) {
    if (!detail::remote_job::has_ended(now)) last_alive = detail::clock::now();
    if (!step || detail::elapsed_since(last_alive) > detail::remote_job::restart_timeout(now)) {
      throw error{"the job's processes died before it had finished, and were not replaced"};
    }
    if (detail::clock::now() > deadline) throw error{"the job is stopping, but has yet to finish"};
    std::this_thread::sleep_for(seconds{0.1});
  }
  return step ? *step : detail::last_logged_step(job_->run()).value_or(version{}).step;
}

std::int64_t job_control::evict(const std::string& host) {
  job_->require_running();
  if (const auto hosts = job_->hosts(); std::ranges::count(hosts, host) == 0) {
    throw config_error{fmt::format("the job has no process on '{}'; it has some on {}", host,
                                   detail::name_some(hosts, 16))};
  }
  auto given = new_command(detail::command_kind::evict);
  given.host = host;
  if (const auto step = detail::command_sender{*job_, given}.send_through_restarts()) return *step;
  throw job_->not_running();
}

void job_control::unquarantine(const std::string& host) {
  job_->find_coordinator();
  const detail::quarantine quarantine{job_->markers()};
  if (!quarantine.contains(host)) {
    const auto others = quarantine.nodes();
    throw config_error{
        "'" + host + "' is not in quarantine" +
        (others.empty() ? "" : "; these nodes are: " + detail::name_some(others, 16))};
  }
  auto given = detail::new_command();
  given.host = host;
  quarantine.release(host);
  job_->log(command_event("unquarantine", given, job_->newest_generation()));
}

void job_control::roll_back(std::int64_t step, flat_range skip, bool is_surely_stopped) {
  if (job_->newest_generation() == 0 && !is_surely_stopped) {
    throw config_error{
        job_->run().locate("") +
        " has no record of a generation, so its job may be running elsewhere; give the run "
        "directory and its --rendezvous, or --stopped if no job uses these checkpoints"};
  }
  auto given = new_command(detail::command_kind::roll_back);
  given.step = step;
  given.skip = skip;
  for (auto newest = job_->newest_generation(); !detail::command_sender{*job_, given}.send();) {
    const auto store = job_->checkpoints();
    detail::timeline timeline{store, job_->rendezvous()};
    timeline.reload();
    const auto through = std::max(newest, next_generation(store) - 1);
    auto point = plan_rollback(store, timeline.rollbacks(), through, step, skip);
    const auto damage = verify_checkpoint(store, detail::checkpoint_key(point.to));
    if (!damage.empty()) throw config_error{damage.front()};
    timeline.roll_back(std::move(point));
    job_->log(command_event("rollback", given, through, step));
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
      const auto reply = job_->ask(who, rpc_service::dump, {}, seconds{5});
      ranks[rank] = reply.empty()
                        ? rank_dump{0, who.host, who.mark.pid, -1, "unknown without a watchdog"}
                        : unpack<rank_dump>(reply);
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
  auto news = command_event("dump", new_command(), sealed.generation);
  news.fields["path"] = folder.path();
  job_->log(news);
  return {folder.path(), std::move(ranks)};
}

}  // namespace stint
