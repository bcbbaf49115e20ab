#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include <stint/core/detail/subprocess.hpp>

namespace stint {

struct program_result {
  bool was_found = true;
  std::string failure{};  ///< Why the program failed, or empty if it succeeded.
  std::string output{};   ///< Standard output and standard error, up to 16 MiB.
};

/// Runs a program from the PATH, such as a vendor's diagnostic or a scheduler's client, and waits
/// for it to end. At the timeout, the program and its process group are killed.
inline program_result run_program(const std::vector<std::string>& words, seconds timeout,
                                  const environment& variables = environment::of_process()) {
  constexpr std::size_t most_output = 16 << 20;
  detail::subprocess program{words, variables, {}, true};
  if (const int code = program.start_error(); code != 0) {
    return {code != ENOENT, "cannot run " + words[0] + ": " + detail::errno_text(code)};
  }
  program_result result;
  const auto status = program.await(timeout, [&](int from) {
    std::array<char, 4096> some{};
    const auto got = ::read(from, some.data(), some.size());
    if (got > 0 && result.output.size() < most_output) {
      result.output.append(some.data(), static_cast<std::size_t>(got));
    }
    return got;
  });
  result.output.erase(result.output.find_last_not_of(" \n") + 1);
  if (!status) {
    result.failure = words[0] + " did not end in " + std::to_string(int(timeout.count())) + " s";
  } else if (WIFSIGNALED(*status)) {
    result.failure = words[0] + " was killed by signal " + std::to_string(WTERMSIG(*status));
  } else if (*status != 0) {
    result.failure = words[0] + " ended with status " + std::to_string(WEXITSTATUS(*status));
  }
  return result;
}

}  // namespace stint
