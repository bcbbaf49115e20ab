#pragma once

#include <fstream>
#include <string>

#include <stint/core/detail/random.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// The key with which a job's processes authenticate each other. It comes from `file` if one is
/// named, and otherwise from the run's store, where the first process to ask creates it.
inline std::string job_secret(const any_store& run, const std::string& file) {
  constexpr std::size_t shortest = 16;
  std::string secret;
  if (!file.empty()) {
    std::ifstream in{file};
    if (!in) throw config_error{"cannot read the secret file " + file + ": " + errno_text()};
    std::getline(in, secret, '\0');
  } else {
    const auto fresh = random_token() + random_token() + random_token() + random_token();
    if (!run.size("secret")) run.create("secret", bytes_of(fresh), readers::owner);
    secret = read_text(run, "secret").value_or("");
  }
  secret.erase(secret.find_last_not_of(" \t\r\n") + 1);
  if (secret.size() < shortest) {
    throw config_error{"the secret in " + (file.empty() ? run.locate("secret") : file) +
                       " must be text of at least " + std::to_string(shortest) + " characters"};
  }
  return secret;
}

}  // namespace stint::detail
