// `stint check`: tests the hardware of this host.
#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <stint/comm/host.hpp>
#include <stint/core/printable.hpp>
#include <stint/health/checks.hpp>
#include <stint/health/pairs.hpp>
#include <stint/metrics/event_log.hpp>
#include <stint/topology/discovery.hpp>
#include <stint/topology/outer_launcher.hpp>

#include "commands.hpp"
#include "json_output.hpp"
#include "stores.hpp"

namespace {

using stint::check_result;

struct check_arguments {
  std::string storage;
  std::string pairs;
  std::string run_dir;
  double timeout = 30;
  bool is_quick = false;
  bool as_json = false;
  stint::environment variables = stint::environment::of_process();
};

stint::any_store open_writable(const std::string& location) {
  return stint::open_store(location, known_stores(), stint::store_check::writable);
}

check_result check_with_peers(const check_arguments& given, const stint::options& setup) {
  if (given.pairs.empty()) return {"pairs", stint::check_status::skipped, "--pairs was not given"};
  const auto outer = stint::outer_launcher::of(given.variables);
  const bool needs_address = outer.spans_hosts && !given.variables.text("STINT_ADDRESS");
  const stint::bootstrap self{.rank = outer.index,
                              .size = outer.copies > 0 ? outer.copies : setup.ranks,
                              .host = setup.host,
                              .address = needs_address ? "auto" : setup.address,
                              .timeout = stint::seconds{given.timeout}};
  if (self.rank >= self.size) throw stint::config_error{"--pairs needs STINT_RANKS in this pod"};
  return stint::check_pairs<stint::host>(open_writable(given.pairs), self, {});
}

void print(const std::vector<check_result>& results, bool as_json) {
  auto rows = json::array();
  for (const auto& [name, status, detail] : results) {
    rows.push_back({{"name", name}, {"status", name_of(status)}, {"detail", detail}});
    if (as_json) continue;
    fmt::print("{:<15} {:<8} {}\n", name, name_of(status), stint::printable(detail));
  }
  if (as_json) print_json(rows);
}

bool is_fit(const check_arguments& given) {
  auto setup = options_outside_job(given.variables);
  if (setup.host.empty()) setup.host = stint::topology::discover(given.variables).name;
  setup.health.checks.depth = given.is_quick ? stint::check_depth::quick : stint::check_depth::full;
  const auto storage =
      given.storage.empty() ? std::nullopt : std::optional{open_writable(given.storage)};
  // First, since the others take each host a time of its own.
  const auto pairs = check_with_peers(given, setup);
  std::vector<check_result> results;
  const auto examine = [&] {
    results = stint::check_host(setup.health.checks, storage);
    results.push_back(pairs);
    print(results, given.as_json);
    return results;
  };
  if (given.run_dir.empty()) {
    examine();
  } else {
    const auto run = open_writable(given.run_dir);
    stint::admit_host(
        {run, setup.rendezvous.empty() ? run : open_writable(setup.rendezvous), setup.health,
         setup.host, setup.node, setup.ranks / std::max(setup.local_size, 1)},
        examine);
  }
  return std::ranges::count(results, stint::check_status::fail, &check_result::status) == 0;
}

}  // namespace

void add_check_command(CLI::App& app, int& status) {
  auto* command = app.add_subcommand("check", "Try this host's hardware, and fail if it is sick");
  const auto given = std::make_shared<check_arguments>();
  static constexpr std::array<forwarded_flag, 3> flags{{
      {"--kernel-log", "STINT_KERNEL_LOG", "FILE", "The kernel's messages [/dev/kmsg]"},
      {"--infiniband-sysfs", "STINT_INFINIBAND_SYSFS", "DIR", "[/sys/class/infiniband]"},
      {"--address", "STINT_ADDRESS", "ADDRESS", "Where the pairs reach this host [auto]"},
  }};
  auto* quick =
      command->add_flag("--quick", given->is_quick, "Only what a process passes before it joins");
  add_flags(*command, health_flags, given->variables);
  add_flags(*command, flags, given->variables);
  command->add_option("--storage", given->storage, "Write to this directory or URL, and read back")
      ->type_name("DIR")
      ->excludes(quick);
  command
      ->add_option("--pairs", given->pairs,
                   "Under srun or mpirun, try links in pairs, which meet in this empty directory")
      ->type_name("DIR");
  command->add_option("--timeout", given->timeout, "Seconds until a pair counts as broken")
      ->check(CLI::Range(0.1, 1e5))
      ->capture_default_str();
  command
      ->add_option("--run-dir", given->run_dir, "Log the results there, and quarantine a sick node")
      ->type_name("DIR");
  add_flags(*command, std::span{rendezvous_flags}.first(1), given->variables);
  command->add_flag("--json", given->as_json, "Print one JSON value");
  command->callback([given, &status] {
    if (!is_fit(*given)) status = stint::exit_status::failure;
  });
}
