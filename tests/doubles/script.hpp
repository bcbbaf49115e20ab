#pragma once

#include <functional>
#include <string>

// What a test tells the doubles and hears from them. `docs/gpu.md` lists the variables.
namespace doubles {

/// The variable `DOUBLES_<name>`.
std::string setting(const std::string& name, const std::string& otherwise = {});
int number(const std::string& name, int otherwise);

/// Takes the milliseconds that the variable `DOUBLES_<name>` gives, unless `stopped` comes first.
void spend(const std::string& name, const std::function<bool()>& stopped = {});

/// Appends a line to the file `DOUBLES_LOG`, if there is one.
void note(const std::string& line);

inline constexpr int violation_status = 70;

/// For a call that the documentation forbids: logs it and ends the process.
[[noreturn]] void violation(const std::string& rule);

inline void require(bool holds, const char* call, const char* otherwise) {
  if (!holds) violation(std::string{call} + ": " + otherwise);
}

/// The fault of `DOUBLES_FAULT=KIND@N` if this is the process's Nth collective. Of the processes
/// that share a log, only the first to get there suffers it.
std::string next_fault();

}  // namespace doubles
