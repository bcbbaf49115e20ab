// `stint crashes`: prints the records that launchers have kept of a run's crashes.
#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <span>
#include <string>

#include <stint/core/printable.hpp>
#include <stint/store/wrappers.hpp>

#include "commands.hpp"
#include "stores.hpp"

namespace crashes {
namespace {

struct arguments {
  std::string directory;
  std::size_t last = 5;
  stint::environment variables = stint::environment::of_process();
};

std::string read_record(const stint::any_store& from, const std::string& key) {
  constexpr std::uint64_t longest = 1 << 20;
  std::string text(std::min(from.size(key).value_or(0), longest), '\0');
  text.resize(from.read(key, 0, std::as_writable_bytes(std::span{text})).value_or(0));
  return text;
}

void print_records(const arguments& given) {
  const auto run = open_existing(given.directory);
  const bool has_key =
      given.variables.text("STINT_KEY_FILE") || given.variables.text("STINT_KEY_COMMAND");
  const auto decrypting = stint::store_wrappers{given.variables}(run);
  const auto names = run.list("crashes");
  if (names.empty()) fmt::print("the run directory has no record of a crash\n");
  for (const auto& name : std::span{names}.last(std::min(given.last, names.size()))) {
    const auto key = "crashes/" + name;
    const bool is_encrypted = name.ends_with(".encrypted");
    if (is_encrypted && !has_key) {
      throw stint::config_error{run.locate(key) +
                                " is encrypted; give its key with --key-file or --key-command"};
    }
    const auto text = read_record(is_encrypted ? decrypting : run, key);
    fmt::print("{}\n{}\n", stint::printable(run.locate(key)), stint::printable(text, "\n\t"));
  }
}

}  // namespace
}  // namespace crashes

void add_crashes_command(CLI::App& app) {
  auto* command =
      app.add_subcommand("crashes", "Show the signal, stack and last output of each crash");
  const auto given = std::make_shared<crashes::arguments>();
  command->add_option("DIR", given->directory, "The run directory, or its URL")->required();
  command->add_option("--last", given->last, "How many of the latest to show [5]")
      ->check(CLI::Range(1, 1 << 20));
  add_flags(*command, key_flags, given->variables);
  command->callback([given] { crashes::print_records(*given); });
}
