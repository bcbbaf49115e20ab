// The `stint` command. Each group of subcommands has a file of its own.
#include <algorithm>
#include <string_view>

#include <stint/core/config.hpp>
#include <stint/launch/guarded_main.hpp>

#include "command_line.hpp"
#include "commands.hpp"

int main(int argc, char** argv) {
  int status = stint::exit_status::success;
  const int failure = stint::guarded_main([&] {
    CLI::App app{"Runs and inspects fault-tolerant training jobs.", "stint"};
    app.set_version_flag("--version", stint::release);
    app.require_subcommand(1);
    // What follows "--" is another program's, and CLI11 would rewrite arguments such as "[1,2]".
    char** const end = argv + argc;
    char** const dashes = std::find(argv, end, std::string_view{"--"});
    add_run_command(app, {std::min(dashes + 1, end), end}, status);
    add_checkpoint_commands(app, status);
    add_control_commands(app);
    add_report_commands(app, status);
    add_crashes_command(app);
    add_plan_command(app);
    add_check_command(app, status);
    add_node_commands(app);
    add_topo_command(app);
    add_place_command(app);
    parse_command_line(app, static_cast<int>(dashes - argv), argv);
  });
  return failure != stint::exit_status::success ? failure : status;
}
