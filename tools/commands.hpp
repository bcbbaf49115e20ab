#pragma once

#include <CLI/CLI.hpp>
#include <array>
#include <string>
#include <vector>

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

// Each adds a subcommand, whose callback sets `status` or throws.
void add_run_command(CLI::App& app, std::vector<std::string> program, int& status);
void add_checkpoint_commands(CLI::App& app, int& status);
void add_report_command(CLI::App& app);
void add_topo_command(CLI::App& app);
void add_place_command(CLI::App& app);
