#pragma once

#include <functional>
#include <string>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/core/environment.hpp>
#include <stint/store/store.hpp>

namespace stint {

struct launch_options {
  std::vector<std::string> command{};
  /// What the processes get. Its `STINT_*` variables describe the job, and say how many to start.
  environment variables = environment::of_process();
  /// Gets a sentence for each death and each distinct error, on a thread of its own.
  std::function<void(const std::string&)> on_notice = [](const std::string& /*notice*/) {};
  /// Opens a run directory that is a URL, whose event log tells whether the job makes progress.
  store_openers stores{};
};

/// What `stint run` does: starts this host's processes, replaces those that die, blocks until the
/// job ends, and returns its exit status.
///
/// It takes SIGCHLD, SIGINT, SIGHUP, SIGTERM, SIGUSR1 and SIGUSR2 while it runs, so the program's
/// other threads must block them. The last five make the processes save and leave. SIGINT and
/// SIGHUP then give a status of 128 plus the signal, and the others `exit_status::requeue`. A
/// second SIGINT ends the processes at once.
STINT_INLINE int launch(const launch_options& setup);

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/launch/launcher.ipp>
#endif
