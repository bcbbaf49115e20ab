#pragma once

#include <pwd.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>

#include <stint/core/environment.hpp>

// NCCL's variables, read as NCCL reads them, and set where it looks for them.
namespace stint::detail {

/// The home folder as NCCL finds it, which is not by `HOME`.
inline std::string home_of_user() {
  passwd entry{};
  passwd* found = nullptr;
  std::string storage(std::size_t{1} << 14, '\0');
  ::getpwuid_r(::getuid(), &entry, storage.data(), storage.size(), &found);
  return found != nullptr ? found->pw_dir : "";
}

/// Adds what NCCL will read from its files, which yield to the environment.
inline environment with_nccl_files(environment variables,
                                   const std::string& systems = "/etc/nccl.conf") {
  const auto named = variables.text("NCCL_CONF_FILE");
  for (const auto& path : {named ? *named : home_of_user() + "/.nccl.conf", systems}) {
    std::ifstream file{path};
    for (std::string line; std::getline(file, line);) {
      const auto equals = line.find('=');
      if (line.starts_with('#') || equals == std::string::npos) continue;
      const auto name = line.substr(0, equals);
      if (!variables.variables().contains(name)) variables.set(name, line.substr(equals + 1));
    }
  }
  return variables;
}

/// NCCL takes any base, and ignores what follows the number.
inline std::optional<std::int64_t> nccl_number(const environment& variables,
                                               const std::string& name) {
  const auto text = variables.text(name);
  return text ? std::optional{std::strtoll(text->c_str(), nullptr, 0)} : std::nullopt;
}

/// Those of the `wanted` variables that the user has set neither in `users` nor in NCCL's files.
inline environment left_unset_by(const environment& users, const environment& wanted) {
  const auto taken = with_nccl_files(users);
  environment settings;
  for (const auto& [name, value] : wanted.variables()) {
    if (!taken.variables().contains(name)) settings.set(name, value);
  }
  return settings;
}

inline void export_variables(const environment& settings) {
  for (const auto& [name, value] : settings.variables()) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): NCCL has no other way in.
    ::setenv(name.c_str(), value.c_str(), 0);
  }
}

}  // namespace stint::detail
