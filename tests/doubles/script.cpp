#include "script.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include <stint/core/detail/posix.hpp>

namespace doubles {

std::string setting(const std::string& name, const std::string& otherwise) {
  const char* value = std::getenv(("DOUBLES_" + name).c_str());  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : otherwise;
}

int number(const std::string& name, int otherwise) {
  return std::stoi(setting(name, std::to_string(otherwise)));
}

void spend(const std::string& name, const std::function<bool()>& stopped) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds{number(name, 0)};
  while (std::chrono::steady_clock::now() < end && !(stopped && stopped())) {
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }
}

void note(const std::string& line) {
  const auto path = setting("LOG");
  if (path.empty()) return;
  const stint::detail::unique_fd log{::open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT, 0600)};
  ::dprintf(log.get(), "%d %s\n", ::getpid(), line.c_str());
}

void violation(const std::string& rule) {
  note("violation " + rule);
  ::dprintf(STDERR_FILENO, "the GPU doubles forbid this: %s\n", rule.c_str());
  std::_Exit(violation_status);
}

std::string next_fault() {
  static std::atomic<int> collectives = 0;
  static const auto fault = setting("FAULT", "none@0");
  const auto at = fault.find('@');
  const std::string kinds = " none hang remote_error hung_abort sticky ";
  require(
      at != std::string::npos && kinds.find(" " + fault.substr(0, at) + " ") != std::string::npos,
      "DOUBLES_FAULT", "it is not KIND@N, for a kind that the doubles have");
  if (++collectives != std::stoi(fault.substr(at + 1))) return {};
  const auto log = setting("LOG");
  if (!log.empty() && ::symlink("taken", (log + ".fault").c_str()) != 0) return {};
  note("fault " + fault);
  return fault.substr(0, at);
}

}  // namespace doubles
