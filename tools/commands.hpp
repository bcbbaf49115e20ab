#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

// Each adds a subcommand, whose callback sets `status` or throws.
void add_run_command(CLI::App& app, std::vector<std::string> program, int& status);
void add_checkpoint_commands(CLI::App& app, int& status);
void add_report_command(CLI::App& app);
void add_topo_command(CLI::App& app);
void add_place_command(CLI::App& app);
