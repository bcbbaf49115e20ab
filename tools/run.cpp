#include <fmt/core.h>

#include <map>
#include <memory>
#include <string>

#include <stint/launch/launcher.hpp>

#include "commands.hpp"

void add_run_command(CLI::App& app, std::vector<std::string> program, int& status) {
  auto* run = app.add_subcommand("run", "Start a job's processes, and replace those that die");
  auto setup = std::make_shared<stint::launch_options>();
  setup->command = std::move(program);
  setup->on_notice = [](const std::string& notice) { fmt::print(stderr, "stint: {}\n", notice); };
  if (!setup->variables.text("STINT_NOTICES")) setup->variables.set("STINT_NOTICES", "1");

  const auto given = std::make_shared<std::map<std::string, std::string>>();
  const auto forward = [&](const char* flags, const char* variable, const char* value_name,
                           const char* help) {
    return run->add_option(flags, (*given)[variable], help)
        ->envname(variable)
        ->type_name(value_name);
  };
  const CLI::Validator whole = CLI::TypeValidator<int>{}.description("");
  const CLI::Validator real = CLI::TypeValidator<double>{}.description("");
  forward("-n,--ranks", "STINT_RANKS", "N", "Working ranks wanted")->required()->check(whole);
  forward("--min", "STINT_MIN", "M", "The fewest ranks to go on with [1]")->check(whole);
  forward("--processes", "STINT_PROCESSES", "P",
          "How many of the ranks to start on this host [all]")
      ->check(whole);
  forward("--address", "STINT_ADDRESS", "ADDRESS", "Where other hosts reach this one [loopback]");
  forward("--spares", "STINT_SPARES", "K", "Further processes that wait for a vacancy [0]")
      ->check(whole);
  forward("--heartbeat-timeout", "STINT_HEARTBEAT_TIMEOUT", "S",
          "Seconds of silence after which a process is left behind [10]")
      ->check(real);
  forward("--hang-timeout", "STINT_HANG_TIMEOUT", "S",
          "The most seconds that a live rank may go without progress [600]")
      ->check(real);
  forward("--rendezvous", "STINT_RENDEZVOUS", "URL",
          "A directory or an etcd:// URL for generations [the run dir]");
  forward("--secret-file", "STINT_SECRET_FILE", "FILE", "The job's secret [made in the run dir]");
  forward("--run-dir", "STINT_RUN_DIR", "DIR", "Holds the event log and the checkpoints")
      ->required();
  run->add_flag_callback(
      "--no-respawn", [setup] { setup->variables.set("STINT_NO_RESPAWN", "1"); },
      "Do not replace a process that dies (Env:STINT_NO_RESPAWN)");
  run->add_flag_callback(
      "--restart-processes", [setup] { setup->variables.set("STINT_RESTART_PROCESSES", "1"); },
      "At a fault, restart all processes from snapshots (Env:STINT_RESTART_PROCESSES)");
  run->footer("End with -- PROGRAM [ARG...]. Running the same command again resumes the job.");
  run->callback([setup, given, &status] {
    for (const auto& [variable, value] : *given) {
      if (!value.empty()) setup->variables.set(variable, value);
    }
    status = stint::launch(*setup);
  });
}
