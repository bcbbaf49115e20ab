// `stint checkpoint`: lists, verifies, exports, pins and rewraps checkpoints.
#include <fmt/format.h>

#include <memory>
#include <string>

#include <stint/checkpoint/catalog.hpp>
#include <stint/core/printable.hpp>
#include <stint/store/wrappers.hpp>

#include "commands.hpp"
#include "json_output.hpp"
#include "stores.hpp"

namespace {

struct checkpoint_arguments {
  std::string path;
  std::string out;
  std::string label = "default";
  bool as_json = false;
  stint::environment variables = stint::environment::of_process();

  stint::any_store open() const { return stint::store_wrappers{variables}(open_existing(path)); }
};

void list(const checkpoint_arguments& given) {
  auto rows = json::array();
  const auto run = given.open();
  for (const auto& [at, path, key] : stint::list_checkpoints(run)) {
    const auto pins = stint::list_pins(run, key);
    rows.push_back(
        {{"step", at.step}, {"generation", at.generation}, {"path", path}, {"pins", pins}});
    if (given.as_json) continue;
    fmt::print("step {:<8} {}{}{}\n", at.step, path,
               pins.empty() ? "" : "  pinned: ", fmt::join(pins, ", "));
  }
  if (given.as_json) {
    print_json(rows);
  } else if (rows.empty()) {
    fmt::print(stderr, "there is no complete checkpoint in {}/checkpoints\n", given.path);
  }
}

int verify(const checkpoint_arguments& given) {
  const auto damage = stint::verify_checkpoint(given.open(), "");
  if (given.as_json) {
    print_json({{"ok", damage.empty()}, {"damage", damage}});
  } else if (damage.empty()) {
    fmt::print("{} matches its checksums\n", given.path);
  } else {
    for (const auto& each : damage) fmt::print("{}\n", stint::printable(each));
  }
  return damage.empty() ? stint::exit_status::success : stint::exit_status::failure;
}

void export_whole_tensors(const checkpoint_arguments& given) {
  const auto checkpoint = given.open();
  stint::export_checkpoint(checkpoint, "", stint::open_store(given.out, known_stores()));
  fmt::print("{}\n", given.as_json ? json_text({{"path", given.out}}) : "wrote " + given.out);
}

void set_pin(const checkpoint_arguments& given, bool is_pinned) {
  const auto [run, key] = open_checkpoint(given.path);
  if (is_pinned && !stint::pin_checkpoint(run, key, given.label)) {
    throw stint::config_error{given.path + " is no complete checkpoint, or is being deleted"};
  }
  if (!is_pinned && !stint::unpin_checkpoint(run, key, given.label)) {
    throw stint::config_error{given.path + " has no pin with the label " + given.label};
  }
  const auto pins = stint::list_pins(run, key);
  const auto text = fmt::format("pins: {}{}", fmt::join(pins, ", "), pins.empty() ? "none" : "");
  fmt::print("{}\n", given.as_json ? json_text({{"pins", pins}}) : text);
}

void rewrap(const checkpoint_arguments& given) {
  const auto keys = stint::store_wrappers{given.variables}.rewrap(open_existing(given.path));
  fmt::print("{}\n", given.as_json ? json_text({{"keys", keys}})
                                   : fmt::format("{} data keys are under the present key", keys));
}

}  // namespace

void add_checkpoint_commands(CLI::App& app, int& status) {
  auto* group =
      app.add_subcommand("checkpoint", "List, verify, export, pin and rewrap checkpoints");
  group->require_subcommand(1);
  const auto given = std::make_shared<checkpoint_arguments>();
  const auto add = [&](const char* name, const char* help, const char* operand, const char* what) {
    auto* command = group->add_subcommand(name, help);
    command->add_option(operand, given->path, what)->required();
    command->add_flag("--json", given->as_json, "Print one JSON value");
    return command;
  };
  const auto with_keys = [&](CLI::App* command) {
    add_flags(*command, key_flags, given->variables);
    return command;
  };
  with_keys(add("list", "List a run's complete checkpoints, oldest first", "DIR",
                "The run directory, or its URL"))
      ->callback([given] { list(*given); });
  with_keys(add("verify", "Check every byte of a checkpoint", "PATH", "The checkpoint's folder"))
      ->callback([given, &status] { status = verify(*given); });
  with_keys(add("export", "Write whole tensors in Hugging Face's layout", "PATH",
                "The checkpoint's folder"))
      ->callback([given] { export_whole_tensors(*given); })
      ->add_option("OUT", given->out, "A new or empty directory, or a URL")
      ->required();
  for (const bool pins : {true, false}) {
    add(pins ? "pin" : "unpin", pins ? "Keep a checkpoint from retention" : "Take a pin off",
        "PATH", "The checkpoint's folder")
        ->callback([given, pins] { set_pin(*given, pins); })
        ->add_option("--label", given->label, "So that several readers can each have a pin")
        ->capture_default_str();
  }
  with_keys(add("rewrap", "Put a run's data keys under a new key", "DIR", "The run directory"))
      ->callback([given] { rewrap(*given); });
}
