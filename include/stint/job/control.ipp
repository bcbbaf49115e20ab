#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <utility>

#include <stint/control/detail/remote_commands.hpp>
#include <stint/health/detail/quarantine.hpp>
#include <stint/job/control.hpp>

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

std::int64_t job_control::stop() { return detail::stop_remote_job(*job_); }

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
  detail::roll_back_remote_job(*job_, step, skip);
}

job_control::saved_dump job_control::dump() {
  auto [path, ranks] = detail::dump_remote_job(*job_);
  return {std::move(path), std::move(ranks)};
}

}  // namespace stint
