#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <thread>
#include <utility>

#include <stint/control/detail/command.hpp>
#include <stint/control/detail/remote_job.hpp>
#include <stint/core/environment.hpp>

namespace stint::detail {

inline command new_command(command_kind kind = {}) {
  const auto user =
      environment::of_process().text("USER").value_or("uid " + std::to_string(::getuid()));
  return {kind, random_bits(), user + "@" + host_name()};
}

/// Gives one command to a job and follows it until it is done, through changes of coordinator.
class command_sender {
 public:
  command_sender(remote_job& job, command given) : job_{&job}, given_{std::move(given)} {}

  /// The step at which it was done. Nothing if the job is not running, or ends first.
  std::optional<std::int64_t> send() {
    try {
      while (const auto coordinator = job_->find_coordinator()) {
        // The last coordinator may have done it and gone while its successor was looked up.
        if (receipt()) break;
        if (const auto step = send_to(*coordinator)) return step;
        if (receipt()) break;
      }
    } catch (const config_error&) {
      if (!receipt()) throw;
    }
    return receipt();
  }

  /// The same, but it goes on with new processes if a launcher replaces them all.
  std::optional<std::int64_t> send_through_restarts() {
    auto step = send();
    while (!step && job_->await_restart(deadline_)) step = send();
    return step;
  }

 private:
  using stage = command_status::stage;

  /// A command expires that long after its sender last asked, so an interrupted one has no late
  /// effect.
  static constexpr seconds lease{2};

  /// Nothing if that process goes, or after a second: a change of coordinator can leave it without
  /// a rank.
  std::optional<std::int64_t> send_to(const process& coordinator) try {
    for (const auto again = deadline_after(seconds{1}); clock::now() < again;) {
      given_.lease = std::min(seconds{deadline_ - clock::now()}, lease).count();
      const auto reply = job_->ask(coordinator, rpc_service::commands, pack(given_), seconds{10});
      if (reply.empty()) break;  // Its components have ended, and the process is about to.
      const auto status = unpack<command_status>(reply);
      if (status.now == stage::done) return status.step;
      if (status.now == stage::refused) throw config_error{status.cause};
      if (status.now == stage::failed) {
        throw error{fmt::format("the save of step {} failed; {}", status.step, status.cause)};
      }
      if (given_.lease <= 0) throw timed_out(status);
      std::this_thread::sleep_for(seconds{0.02});
    }
    return std::nullopt;
  } catch (const regroup&) {
    return std::nullopt;
  }

  static error timed_out(const command_status& status) {
    if (status.now == stage::waiting) {
      return error{"no commit took the command up in time, and it lapses; try `dump`"};
    }
    if (status.now == stage::proposed) {
      return error{
          "the job has taken the command up, and may still carry it out; see `stint status`"};
    }
    return error{fmt::format("step {} is still being written", status.step)};
  }

  std::optional<std::int64_t> receipt() const {
    const auto text = job_->markers().read(receipt_marker(given_));
    if (!text) return std::nullopt;
    std::int64_t step = 0;
    std::from_chars(text->data(), text->data() + text->size(), step);
    if (std::to_string(step) == *text) return step;
    throw damage_error{fmt::format("the command was carried out, but its receipt, {}, is damaged",
                                   job_->markers().locate(receipt_marker(given_)))};
  }

  remote_job* job_;
  command given_;
  instant deadline_ = job_->deadline();
};

}  // namespace stint::detail
