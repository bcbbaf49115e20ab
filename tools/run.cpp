// `stint run`: turns its flags into the library's variables, and launches a job.
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <stint/launch/launcher.hpp>
#include <stint/topology/discovery.hpp>
#include <stint/topology/files.hpp>
#include <stint/topology/kubernetes.hpp>

#include "commands.hpp"
#include "stores.hpp"

namespace {

stint::topology::location listed_location(const std::vector<std::string>& files,
                                          const std::string& name) {
  const auto short_name = [](const std::string& full) { return full.substr(0, full.find('.')); };
  const auto hosts = stint::topology::read_files(files).hosts;
  auto found = std::ranges::find(hosts, name, &stint::topology::host::name);
  if (found == hosts.end()) {
    found = std::ranges::find(hosts, short_name(name),
                              [&](const auto& each) { return short_name(each.name); });
  }
  if (found != hosts.end()) return found->where;
  throw stint::config_error{fmt::format(
      "this host, {}, is none of the {} in the topology files; STINT_HOST gives it another name",
      name, hosts.size())};
}

/// Tells the processes what they could not find out themselves. The user's variables stay.
void locate(stint::launch_options& setup, const std::vector<std::string>& files) {
  auto& variables = setup.variables;
  stint::topology::location where;
  if (!files.empty()) {
    where = listed_location(files, stint::topology::discover(variables).name);
  } else if (!variables.text("SLURM_JOB_ID")) {
    try {
      const auto labelled = stint::topology::locate_in_kubernetes(variables);
      if (labelled) where = stint::topology::discover(variables, *labelled).where;
    } catch (const stint::error& problem) {
      setup.on_notice(fmt::format("placing this host without its node labels: {}", problem.what()));
    }
  }
  const auto offer = [&](const char* variable, const std::string& value) {
    if (!value.empty() && !variables.text(variable)) variables.set(variable, value);
  };
  offer("STINT_NVLINK_DOMAIN", where.nvlink_domain);
  std::string switches;
  for (const auto& each : where.switches) switches += each + "\n";  // A name can have commas.
  offer("STINT_SWITCHES", switches);
}

}  // namespace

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
  forward("-n,--ranks", "STINT_RANKS", "N", "Working ranks wanted [under srun, all that it starts]")
      ->check(whole);
  forward("--min", "STINT_MIN", "M", "The fewest ranks to go on with [1]")->check(whole);
  forward("--processes", "STINT_PROCESSES", "P",
          "How many processes to start on this host [its share of the ranks]")
      ->check(whole);
  forward("--address", "STINT_ADDRESS", "ADDRESS",
          "Where other hosts reach this one: an address, an interface or auto [loopback]");
  forward("--spares", "STINT_SPARES", "K", "Further processes that wait for a vacancy [0]")
      ->check(whole);
  forward("--heartbeat-timeout", "STINT_HEARTBEAT_TIMEOUT", "S",
          "Seconds of silence after which a process is left behind [10]")
      ->check(real);
  forward("--hang-timeout", "STINT_HANG_TIMEOUT", "S",
          "The most seconds that a live rank may go without progress [600]")
      ->check(real);
  add_flags(*run, rendezvous_flags, setup->variables);
  forward("--placement", "STINT_PLACEMENT", "ORDER", "topology, or hostname to compare [topology]");
  forward("--confine", "STINT_CONFINE", "AXIS",
          "The outermost axis to keep inside an NVLink domain, or none [the inner axes]");
  const auto files = std::make_shared<std::vector<std::string>>();
  run->add_option("--topology", *files,
                  "Files that say where this host stands, as for `stint topo`")
      ->type_name("FILE");
  forward("--run-dir", "STINT_RUN_DIR", "DIR",
          "A directory or an s3:// URL for the event log and the checkpoints")
      ->required();
  add_flags(*run, checkpoint_dir_flag, setup->variables);
  forward("--checkpoint-every", "STINT_CHECKPOINT_EVERY", "STEPS",
          "Steps between checkpoints; 0 for the last only [as their cost allows]")
      ->check(CLI::Range(0, 1 << 30));
  forward("--keep-checkpoints", "STINT_KEEP_CHECKPOINTS", "K", "The newest to keep [3]")
      ->check(CLI::Range(2, 1 << 20));
  forward("--keep-every", "STINT_KEEP_EVERY", "STEPS", "Also keep one in this many steps for good")
      ->check(CLI::Range(0, 1 << 30));
  forward("--cache-dir", "STINT_CACHE_DIR", "DIR", "Read checkpoints through a cache on this disk");
  add_flags(*run, key_flags, setup->variables);
  forward("--allow-change", "STINT_ALLOW_CHANGE", "NAME,...",
          "Resume although these parts of the fingerprint differ");
  forward("--allow-new", "STINT_ALLOW_NEW", "PATTERN,...", "Tensors that the checkpoint may lack");
  forward("--allow-dropped", "STINT_ALLOW_DROPPED", "PATTERN,...",
          "Stored tensors that the job may lack");
  forward("--rename", "STINT_RENAME", "OLD=NEW,...",
          "Parts of stored tensors' names that have changed");
  forward("--checks", "STINT_CHECKS", "DEPTH",
          "Before a process joins: none, quick or full [quick]");
  add_flags(*run, health_flags, setup->variables);
  run->add_flag_callback(
      "--tune-checkpoints", [setup] { setup->variables.set("STINT_TUNE_CHECKPOINTS", "1"); },
      "Choose the interval from costs and failures (Env:STINT_TUNE_CHECKPOINTS)");
  run->add_flag_callback(
      "--no-respawn", [setup] { setup->variables.set("STINT_NO_RESPAWN", "1"); },
      "Do not replace a process that dies (Env:STINT_NO_RESPAWN)");
  run->add_flag_callback(
      "--restart-processes", [setup] { setup->variables.set("STINT_RESTART_PROCESSES", "1"); },
      "At a fault, restart all processes from snapshots (Env:STINT_RESTART_PROCESSES)");
  run->footer("End with -- PROGRAM [ARG...]. Running the same command again resumes the job.");
  run->callback([setup, given, files, &status] {
    for (const auto& [variable, value] : *given) {
      if (!value.empty()) setup->variables.set(variable, value);
    }
    locate(*setup, *files);
    setup->stores = known_stores();
    status = stint::launch(*setup);
  });
}
