#include <fmt/core.h>

#include <memory>
#include <string>

#include <stint/checkpoint/catalog.hpp>
#include <stint/core/detail/json.hpp>

#include "commands.hpp"
#include "stores.hpp"

namespace {

using stint::detail::json;
using stint::detail::to_line;

struct arguments {
  std::string path;
  std::string out;
  bool as_json = false;
};

void list(const arguments& given) {
  auto rows = json::array();
  for (const auto& [at, path] : stint::list_checkpoints(open_existing(given.path))) {
    rows.push_back({{"step", at.step}, {"generation", at.generation}, {"path", path}});
    if (!given.as_json) fmt::print("step {:<8} {}\n", at.step, path);
  }
  if (given.as_json) {
    fmt::print("{}\n", to_line(rows));
  } else if (rows.empty()) {
    fmt::print(stderr, "there is no complete checkpoint in {}/checkpoints\n", given.path);
  }
}

int verify(const arguments& given) {
  const auto damage = stint::verify_checkpoint(open_existing(given.path));
  if (given.as_json) {
    fmt::print("{}\n", to_line({{"ok", damage.empty()}, {"damage", damage}}));
  } else if (damage.empty()) {
    fmt::print("{} matches its checksums\n", given.path);
  } else {
    for (const auto& each : damage) fmt::print("{}\n", each);
  }
  return damage.empty() ? stint::exit_status::success : stint::exit_status::failure;
}

void export_whole_tensors(const arguments& given) {
  const auto checkpoint = open_existing(given.path);
  stint::export_checkpoint(checkpoint, stint::open_store(given.out, known_stores()));
  fmt::print("{}\n", given.as_json ? to_line({{"path", given.out}}) : "wrote " + given.out);
}

}  // namespace

void add_checkpoint_commands(CLI::App& app, int& status) {
  auto* group = app.add_subcommand("checkpoint", "List, verify and export checkpoints");
  group->require_subcommand(1);
  const auto given = std::make_shared<arguments>();
  const auto add = [&](const char* name, const char* help, const char* operand, const char* what) {
    auto* command = group->add_subcommand(name, help);
    command->add_option(operand, given->path, what)->required();
    command->add_flag("--json", given->as_json, "Print one JSON value");
    return command;
  };
  add("list", "List a run's complete checkpoints, oldest first", "DIR",
      "The run directory, or its URL")
      ->callback([given] { list(*given); });
  add("verify", "Check every byte of a checkpoint", "PATH", "The checkpoint's folder")
      ->callback([given, &status] { status = verify(*given); });
  add("export", "Write whole tensors in Hugging Face's layout", "PATH", "The checkpoint's folder")
      ->callback([given] { export_whole_tensors(*given); })
      ->add_option("OUT", given->out, "A new or empty directory, or a URL")
      ->required();
}
