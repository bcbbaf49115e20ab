#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <stint/checkpoint/catalog.hpp>
#include <stint/control/detail/command_sender.hpp>
#include <stint/elastic/detail/timeline.hpp>
#include <stint/elastic/detail/watchdog/dump_files.hpp>
#include <stint/store/detail/in_parallel.hpp>

// The operator's side of those commands that take more than one message to the job.
namespace stint::detail {

/// Waits until the job has finished, and gives its last step.
inline std::int64_t stop_remote_job(remote_job& job) {
  job.require_running();
  const auto deadline = job.deadline();
  // A job can finish between two questions.
  const auto step = command_sender{job, new_command(command_kind::stop)}.send_through_restarts();
  auto last_alive = clock::now();
  for (auto now = job.look(); !now.finished; now = job.look()) {
    if (!remote_job::has_ended(now)) last_alive = clock::now();
    if (!step || elapsed_since(last_alive) > remote_job::restart_timeout(now)) {
      throw error{"the job's processes died before it had finished, and were not replaced"};
    }
    if (clock::now() > deadline) throw error{"the job is stopping, but has yet to finish"};
    std::this_thread::sleep_for(seconds{0.1});
  }
  return step ? *step : last_logged_step(job.run()).value_or(version{}).step;
}

/// If the job is not running, this writes the rollback's record itself.
inline void roll_back_remote_job(remote_job& job, std::int64_t step, flat_range skip) {
  auto given = new_command(command_kind::roll_back);
  given.step = step;
  given.skip = skip;
  for (auto newest = job.newest_generation(); !command_sender{job, given}.send();) {
    const auto store = job.checkpoints();
    detail::timeline timeline{store, job.rendezvous()};
    timeline.reload();
    const auto through = std::max(newest, next_generation(store) - 1);
    auto point = plan_rollback(store, timeline.rollbacks(), through, step, skip);
    const auto damage = verify_checkpoint(store, checkpoint_key(point.to));
    if (!damage.empty()) throw config_error{damage.front()};
    timeline.roll_back(std::move(point));
    job.log(command_event("rollback", given, through, step));
    // A job that has started meanwhile may have missed it.
    if (const auto now = job.newest_generation(); std::exchange(newest, now) == now) return;
  }
}

/// Asks every rank what it is doing. Gives the folder that the answers are saved in, and those.
inline std::pair<std::string, std::vector<rank_dump>> dump_remote_job(remote_job& job) {
  if (remote_job::has_ended(job.look())) throw job.not_running();
  const auto sealed = job.members();
  if (sealed.size() == 0) throw config_error{"the job has yet to form its first generation"};
  std::vector<rank_dump> ranks(sealed.members.size());
  std::atomic<bool> has_answer = false;
  job.connect();
  in_parallel(ranks.size(), 64, [&](std::size_t rank) {
    const auto& who = sealed.members[rank].who;
    try {
      const auto reply = job.ask(who, rpc_service::dump, {}, seconds{5});
      ranks[rank] = reply.empty()
                        ? rank_dump{0, who.host, who.mark.pid, -1, "unknown without a watchdog"}
                        : unpack<rank_dump>(reply);
      has_answer = true;
    } catch (const regroup&) {
      ranks[rank] = {0, who.host, who.mark.pid, -1, "no answer: frozen, cut off or dead"};
    }
    ranks[rank].rank = static_cast<int>(rank);
  });
  if (!has_answer) job.require_running();

  const auto occasion = fmt::format("{:.0f}", 1000 * unix_time());
  const dump_folder folder{job.run(), sealed.generation, occasion};
  in_parallel(ranks.size(), 16, [&](std::size_t rank) { folder.write(ranks[rank]); });
  folder.summarise(ranks);
  auto news = command_event("dump", new_command(), sealed.generation);
  news.fields["path"] = folder.path();
  job.log(news);
  return {folder.path(), std::move(ranks)};
}

}  // namespace stint::detail
