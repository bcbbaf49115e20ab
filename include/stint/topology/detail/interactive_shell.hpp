#pragma once

#include <unistd.h>

#include <fstream>
#include <optional>
#include <string>

#include <stint/core/detail/system.hpp>
#include <stint/core/environment.hpp>

namespace stint::detail {

/// Whether a process has been given nothing to run, as with `bash -l` but not `bash train.sh`.
inline bool has_only_options(int pid) {
  std::ifstream words{"/proc/" + std::to_string(pid) + "/cmdline"};
  std::string word;
  std::getline(words, word, '\0');
  while (std::getline(words, word, '\0')) {
    if (!word.starts_with('-')) return false;
  }
  return true;
}

/// The variables that the nearest interactive shell above this process was started with, if there
/// is such a shell. A launcher that set them has started the shell, and not this process.
inline environment variables_of_interactive_shell() {
  environment found;
  int pid = ::getppid();
  for (auto status = status_of(pid); status; status = status_of(pid = status->parent)) {
    if (!status->has_terminal || !has_only_options(pid)) continue;
    std::ifstream entries{"/proc/" + std::to_string(pid) + "/environ"};
    for (std::string name, value;
         std::getline(entries, name, '=') && std::getline(entries, value, '\0');) {
      found.set(name, value);
    }
    break;
  }
  return found;
}

}  // namespace stint::detail
