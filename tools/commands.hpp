#pragma once

#include <CLI/CLI.hpp>
#include <array>
#include <span>
#include <string>
#include <vector>

#include <stint/core/environment.hpp>
#include <stint/job/options.hpp>

/// A flag that only sets one of the library's environment variables.
struct forwarded_flag {
  const char* name;
  const char* variable;
  const char* type;
  const char* help;
};

inline constexpr std::array<forwarded_flag, 4> key_flags{{
    {"--key-file", "STINT_KEY_FILE", "FILE", "The checkpoints are encrypted under this key"},
    {"--key-command", "STINT_KEY_COMMAND", "PROGRAM", "Or under one that this program keeps"},
    {"--former-key-file", "STINT_FORMER_KEY_FILE", "FILE", "A key that only opens older ones"},
    {"--former-key-command", "STINT_FORMER_KEY_COMMAND", "PROGRAM", "Or a program that does"},
}};

inline constexpr std::array<forwarded_flag, 2> rendezvous_flags{{
    {"--rendezvous", "STINT_RENDEZVOUS", "URL",
     "A directory or an etcd:// URL for generations [the run dir]"},
    {"--secret-file", "STINT_SECRET_FILE", "FILE", "The job's secret [made in the run dir]"},
}};

inline constexpr std::array<forwarded_flag, 1> checkpoint_dir_flag{{
    {"--checkpoint-dir", "STINT_CHECKPOINT_DIR", "DIR",
     "Another directory or URL for the checkpoints [the run dir]"},
}};

inline constexpr std::array<forwarded_flag, 2> health_flags{{
    {"--expect", "STINT_EXPECT", "NAME=NUMBER,...",
     "What a healthy host has, as in gpus=4,ports=4"},
    {"--on-quarantine", "STINT_ON_QUARANTINE", "COMMAND",
     "Run for a node that is put in quarantine, such as 'stint drain'"},
}};

/// The options for a command that is no rank of the job, whatever a batch script's variables say.
inline stint::options options_outside_job(stint::environment variables) {
  variables.set("STINT_LOCAL_RANK", "0");
  if (!variables.text("STINT_RANKS")) variables.set("STINT_RANKS", "1");
  return stint::options::from_environment(variables);
}

/// Each flag sets its variable in `variables`, which must outlive the command.
inline void add_flags(CLI::App& command, std::span<const forwarded_flag> flags,
                      stint::environment& variables) {
  for (const auto& flag : flags) {
    const auto set = [&variables, flag](const std::string& value) {
      variables.set(flag.variable, value);
    };
    command.add_option_function<std::string>(flag.name, set, flag.help)
        ->envname(flag.variable)
        ->type_name(flag.type);
  }
}

// Each adds a subcommand, whose callback sets `status` or throws.
void add_run_command(CLI::App& app, std::vector<std::string> program, int& status);
void add_checkpoint_commands(CLI::App& app, int& status);
void add_control_commands(CLI::App& app);
void add_report_commands(CLI::App& app, int& status);
void add_crashes_command(CLI::App& app);
void add_plan_command(CLI::App& app);
void add_check_command(CLI::App& app, int& status);
void add_node_commands(CLI::App& app);
void add_topo_command(CLI::App& app);
void add_place_command(CLI::App& app);
