// `stint report`, `stint status` and `stint serve`: show what a run's event log tells.
#include <fmt/core.h>

#include <chrono>
#include <condition_variable>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "commands.hpp"
#include "json_output.hpp"
#include "report/as_json.hpp"
#include "report/exports.hpp"
#include "report/page.hpp"
#include "report/prometheus.hpp"
#include "report/requirement.hpp"
#include "report/server.hpp"
#include "report/status.hpp"
#include "report/terminal.hpp"
#include "write_file.hpp"

namespace report {
namespace {

struct arguments {
  std::string directory;
  std::string page_file;
  std::string trace_file;
  std::string csv_file;
  std::vector<std::string> requirements;
  std::string listen = "127.0.0.1:9464";
  bool as_json = false;
  bool has_series = false;
  bool as_prometheus = false;
  bool only_state = false;
  bool until_now = false;
  stint::environment variables = stint::environment::of_process();
};

stint::job_control::run_status status_of(const arguments& given) {
  auto setup = options_outside_job(given.variables);
  setup.run_dir = given.directory;
  setup.stores = known_stores();
  return stint::job_control{setup}.status();
}

run_record read_run(const arguments& given, bool keeps_history) {
  const auto owns_ranks = [&] {
    try {
      return given.until_now || status_of(given).state == "running";
    } catch (const stint::error&) {
      return false;  // There is only a log, or the records are elsewhere.
    }
  };
  return {given.directory, {.keeps_history = keeps_history, .owns_ranks = owns_ranks}};
}

bool show_report(const arguments& given) {
  const std::vector<requirement> required(given.requirements.begin(), given.requirements.end());
  const bool writes_files = !(given.page_file + given.trace_file + given.csv_file).empty();
  const auto run = read_run(given, given.has_series || writes_files);
  if (run.unreadable_lines > 0) {
    fmt::print(stderr, "warning: skipped {} lines that are not events, the first at {}\n",
               run.unreadable_lines, stint::printable(run.first_unreadable));
  }
  run.require_generation();
  const auto summary = summary_as_json(run);
  std::vector<std::string> breaches;
  for (const auto& each : required) {
    if (const auto breach = each.breach_in(summary)) breaches.push_back(*breach);
  }
  if (!given.page_file.empty()) write_file(given.page_file, as_page(run));
  if (!given.trace_file.empty())
    write_file(given.trace_file, [&](std::ostream& out) { write_trace(out, run); });
  if (!given.csv_file.empty())
    write_file(given.csv_file, [&](std::ostream& out) { write_csv(out, run); });
  if (given.has_series) {
    write_with_series(std::cout, summary, run);
    if (!std::cout.flush()) throw stint::error{"cannot write the series to standard output"};
  } else if (given.as_json) {
    print_json(summary);
  } else if (given.as_prometheus) {
    fmt::print("{}", exposition{run}.text());
  } else {
    print_summary(run);
  }
  std::fflush(stdout);
  for (const auto& each : breaches) fmt::print(stderr, "{}\n", each);
  return breaches.empty();
}

void show_status(const arguments& given) {
  const auto found = status_of(given);
  if (given.only_state) return fmt::print("{} in generation {}\n", found.state, found.generation);
  const auto run = stint::read_progress(open_existing(given.directory),
                                        [&] { return found.state == "running"; });
  const auto now = brought_up_to_date(found, run);
  given.as_json ? print_json(status_as_json(now, run)) : print_status(now, run);
}

/// Returns false at once when a stop is requested.
bool sleep_unless_stopped(stint::seconds pause, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock{mutex};
  std::condition_variable_any{}.wait_for(lock, stop, pause, [] { return false; });
  return !stop.stop_requested();
}

/// Serves the last reading of the log, since a long log takes longer to read than Prometheus waits.
void serve_run(const arguments& given) {
  using documents = std::map<std::string, document>;
  const auto read = [&] {
    const auto run = read_run(given, true);
    return documents{{"/", {"text/html", as_page(run)}},
                     {"/metrics", {"text/plain; version=0.0.4", exposition{run}.text()}}};
  };
  std::mutex mutex;
  auto latest = read();
  std::string problem;
  const auto refresh = [&] {
    try {
      auto next = read();
      const std::scoped_lock lock{mutex};
      latest = std::move(next);
      problem.clear();
    } catch (const std::exception& failure) {
      const std::scoped_lock lock{mutex};
      problem = failure.what();
    }
  };
  const std::jthread reader{[&](const std::stop_token& stop) {
    stint::seconds took{};
    while (sleep_unless_stopped(stint::seconds{1} + 2 * took, stop)) {
      const auto begun = std::chrono::steady_clock::now();
      refresh();
      took = std::chrono::steady_clock::now() - begun;
    }
  }};
  serve(given.listen, [&](const std::string& path) {
    const std::scoped_lock lock{mutex};
    if (!problem.empty()) throw stint::error{problem};
    return latest.contains(path) ? std::optional{latest[path]} : std::nullopt;
  });
}

}  // namespace
}  // namespace report

void add_report_commands(CLI::App& app, int& status) {
  const auto given = std::make_shared<report::arguments>();
  const auto add = [&](const char* name, const char* help) {
    auto* command = app.add_subcommand(name, help);
    command->add_option("DIR", given->directory, "The run directory, or its URL")->required();
    add_flags(*command, std::span{rendezvous_flags}.first(1), given->variables);
    return command;
  };

  auto* summary = add("report", "Show a run's goodput, MFU and lost time");
  auto* as_json = summary->add_flag("--json", given->as_json, "Print one JSON value");
  summary->add_flag("--series", given->has_series, "With each step's values in it")->needs(as_json);
  summary->add_flag("--prometheus", given->as_prometheus, "Print Prometheus's text format")
      ->excludes(as_json);
  summary->add_option("--html", given->page_file, "Also write a page")->type_name("FILE");
  summary->add_option("--trace", given->trace_file, "Also write a trace for Perfetto")
      ->type_name("FILE");
  summary->add_option("--csv", given->csv_file, "Also write each step's values")->type_name("FILE");
  summary
      ->add_option("--require", given->requirements, "Fail unless it holds, as in 'goodput>=0.96'")
      ->allow_extra_args(false)
      ->type_name("BOUND");
  summary->add_flag("--until-now", given->until_now, "Count the time since an unfinished run died");
  summary->callback([given, &status] {
    if (!report::show_report(*given)) status = stint::exit_status::failure;
  });

  auto* live = add("status", "Show how a job is doing now");
  live->add_flag("--state", given->only_state, "Print only the state and the generation")
      ->excludes(live->add_flag("--json", given->as_json, "Print one JSON value"));
  live->callback([given] { report::show_status(*given); });

  auto* server = add("serve", "Serve a run's metrics to Prometheus, and its page to a browser");
  server->add_option("--listen", given->listen, "There is no authentication")
      ->type_name("IP-ADDRESS:PORT")
      ->capture_default_str();
  server->callback([given] { report::serve_run(*given); });
}
