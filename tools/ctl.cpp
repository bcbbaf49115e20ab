// `stint ctl`, `stint rollback` and `stint fork`: an operator's commands for a run.
#include <fmt/core.h>

#include <charconv>
#include <memory>
#include <optional>
#include <string>

#include <stint/checkpoint/catalog.hpp>
#include <stint/core/printable.hpp>
#include <stint/job/control.hpp>
#include <stint/store/wrappers.hpp>

#include "commands.hpp"
#include "json_output.hpp"
#include "stores.hpp"

namespace {

using stint::config_error;

/// Parses a step or a position. CLI11 would read the zeros in a checkpoint's name as octal.
std::optional<std::int64_t> decimal(const std::string& text) {
  std::int64_t number = 0;
  const auto* end = text.data() + text.size();
  const auto [stop, problem] = std::from_chars(text.data(), end, number);
  return problem == std::errc{} && stop == end && number >= 0 ? std::optional{number}
                                                              : std::nullopt;
}

struct control_arguments {
  std::string path;
  std::string action;
  std::string host;
  std::string out;
  std::optional<std::string> skip;
  std::string step;
  bool is_stopped = false;
  double timeout = 600;
  bool as_json = false;
  stint::environment variables = stint::environment::of_process();

  stint::job_control control() const {
    auto setup = options_outside_job(variables);
    setup.run_dir = path;
    setup.stores = known_stores();
    setup.wrap_checkpoints = stint::store_wrappers{variables};
    return stint::job_control{setup, stint::seconds{timeout}};
  }

  stint::flat_range skipped() const {
    if (!skip) return {};
    const auto colon = skip->find(':');
    const auto begin = decimal(skip->substr(0, colon));
    const auto end = colon == std::string::npos ? std::nullopt : decimal(skip->substr(colon + 1));
    if (begin && end && *begin < *end) return {*begin, *end};
    throw config_error{"--skip-data is '" + *skip + "', not BEGIN:END with BEGIN below END"};
  }

  void say(const json& value, const std::string& text) const {
    fmt::print("{}\n",
               as_json ? json_text(value) : stint::printable(text, action == "dump" ? "\n\t" : ""));
  }
};

void control(const control_arguments& given) {
  const bool takes_host = given.action == "evict" || given.action == "unquarantine";
  if (takes_host == given.host.empty()) {
    throw config_error{given.action + (takes_host ? " needs a HOST" : " takes no HOST")};
  }
  auto job = given.control();
  const auto at_step = [&](std::int64_t step, const std::string& text) {
    given.say({{"step", step}}, fmt::format("{} step {}", text, step));
  };
  if (given.action == "save") return at_step(job.save(), "saved");
  if (given.action == "stop") return at_step(job.stop(), "stopped after");
  if (given.action == "evict") return at_step(job.evict(given.host), given.host + " left after");
  if (given.action == "unquarantine") {
    job.unquarantine(given.host);
    return given.say({{"host", given.host}}, given.host + " may join again");
  }
  const auto [path, ranks] = job.dump();
  auto described = json::array();
  for (const auto& each : ranks) described.push_back(json::parse(stint::to_json(each)));
  given.say({{"path", path}, {"ranks", described}}, stint::describe(ranks) + "saved in " + path);
}

void roll_back(const control_arguments& given) {
  const auto step = decimal(given.step);
  if (!step) throw config_error{"--to is '" + given.step + "', which is no step"};
  given.control().roll_back(*step, given.skipped(), given.is_stopped);
  given.say({{"step", *step}}, fmt::format("the run goes on from step {}", *step));
}

void fork_run(const control_arguments& given) {
  const stint::store_wrappers wrap{given.variables};
  const auto [run, key] = open_checkpoint(given.path);
  const auto made = stint::fork_checkpoint(
      wrap(run), key, wrap(stint::open_store(given.out, known_stores())), given.skipped());
  given.say({{"step", made.at.step}, {"path", made.path}},
            fmt::format("a job in {} goes on from step {}", given.out, made.at.step));
}

}  // namespace

void add_control_commands(CLI::App& app) {
  const auto given = std::make_shared<control_arguments>();
  const auto add = [&](const char* name, const char* help,
                       void (*action)(const control_arguments&)) {
    auto* command = app.add_subcommand(name, help);
    command->add_flag("--json", given->as_json, "Print one JSON value");
    command->callback([given, action] { action(*given); });
    return command;
  };
  const auto reach_run = [&](CLI::App* command) {
    command->add_option("DIR", given->path, "The run directory, or its URL")->required();
    command->add_option("--timeout", given->timeout, "Seconds to wait for the job")
        ->check(CLI::Range(0.1, 1e7))
        ->capture_default_str();
    add_flags(*command, rendezvous_flags, given->variables);
  };
  const auto skip_data = [&](CLI::App* command) {
    command
        ->add_option_function<std::string>(
            "--skip-data", [given](const std::string& text) { given->skip = text; },
            "Leave out these places in the order of samples")
        ->type_name("BEGIN:END");
    add_flags(*command, key_flags, given->variables);
  };

  auto* ctl = add("ctl", "Act on a live job", control);
  reach_run(ctl);
  ctl->add_option("ACTION", given->action, "What to do")
      ->required()
      ->check(CLI::IsMember({"save", "stop", "dump", "evict", "unquarantine"}));
  ctl->add_option("HOST", given->host, "For evict and unquarantine");

  auto* back = add("rollback", "Make a live or a stopped run go on from a checkpoint", roll_back);
  reach_run(back);
  back->add_option("--to", given->step, "The checkpoint's step")->required()->type_name("STEP");
  back->add_flag("--stopped", given->is_stopped, "No job uses DIR, which holds only checkpoints");
  add_flags(*back, checkpoint_dir_flag, given->variables);
  skip_data(back);

  auto* fork = add("fork", "Start a new run from a copy of a checkpoint", fork_run);
  fork->add_option("CHECKPOINT", given->path, "The checkpoint's folder")->required();
  fork->add_option("NEWDIR", given->out, "A new or empty directory, or a URL")->required();
  skip_data(fork);
}
