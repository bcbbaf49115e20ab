#pragma once

#include <CLI/CLI.hpp>
#include <iostream>
#include <string>

#include <stint/core/error.hpp>

/// Parses the arguments. Returns false after printing help. A bad flag throws `config_error`.
inline bool parse_command_line(CLI::App& app, int argc, char** argv) try {
  app.parse(argc, argv);
  return true;
} catch (const CLI::Success& request) {
  app.exit(request);
  return false;
} catch (const CLI::ParseError& problem) {
  // A misspelt flag also leaves a required one missing. The misspelling is the cause.
  const auto unknown = app.remaining(true);
  const bool misspelt = !unknown.empty();
  throw stint::config_error{(misspelt ? "unknown argument " + unknown.front() : problem.what()) +
                            std::string{"; see --help"}};
}
