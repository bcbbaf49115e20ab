#pragma once

#include <elf.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <string>
#include <string_view>
#include <utility>

#include <stint/core/detail/crash_handler.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/core/printable.hpp>
#include <stint/elastic/detail/watchdog/stacks.hpp>
#include <stint/launch/detail/child.hpp>

namespace stint::detail {

/// Tells how a process has ended, from its exit status and what it has left with the launcher.
class crash_report {
 public:
  crash_report(child_exit end, int pid) : end_{std::move(end)}, pid_{pid} {
    // Below a wrapper script, an earlier program can have left the trace of one that was killed.
    if (end_.trace.size() < sizeof(crash_trace) || end_.signal == SIGKILL) return;
    std::memcpy(&trace_, end_.trace.data(), sizeof trace_);
    end_.signal = trace_.signal;
    pid_ = trace_.pid;
  }

  int pid() const { return pid_; }
  int status() const { return end_.status; }
  bool was_frozen() const { return end_.was_frozen; }

  /// Its name, or nothing if the process has exited.
  std::string signal() const {
    if (end_.signal == 0) return {};
    const char* name = ::sigabbrev_np(end_.signal);
    return name != nullptr ? std::string{"SIG"} + name : fmt::format("signal {}", end_.signal);
  }

  /// What follows the report's first line. It can hold secrets, but no control characters.
  std::string details() const {
    std::string text;
    if (trace_.is_fault != 0) text += fmt::format("address: {}\n", trace_.address);
    if (!end_.message.empty()) text += "error: " + end_.message + "\n";
    if (trace_.signal != 0) text += stack();
    text += "\nend of standard error:\n";
    for (std::string_view rest = end_.standard_error; !rest.empty();)
      text += fmt::format("  {}\n", take_until(rest, '\n'));
    return printable(text, "\n\t");
  }

 private:
  static constexpr int handler_frames = 2;

  std::string stack() const {
    const std::string_view thread{trace_.thread.data(), trace_.thread.size()};
    auto text = fmt::format("\nstack of thread {}:\n", thread.substr(0, thread.find('\0')));
    const int depth = std::min(trace_.depth, static_cast<int>(trace_.frames.size()));
    for (int level = handler_frames; level < depth; ++level) {
      // All but the first are return addresses, which can lie just past their function.
      const auto address = reinterpret_cast<std::uintptr_t>(trace_.frames[std::size_t(level)]);
      text += "  " + frame_at(address - (level > handler_frames ? 1 : 0)) + "\n";
    }
    return text;
  }

  /// The function, with its file and the address in that file for `addr2line`.
  std::string frame_at(std::uint64_t address) const {
    std::uint64_t base = 0;  // Where the start of the file lies.
    for (auto map = std::string_view{end_.trace}.substr(sizeof trace_); !map.empty();) {
      auto line = take_until(map, '\n');
      const auto begin = leading_integer<std::uint64_t>(take_until(line, '-'), 16);
      const auto end = leading_integer<std::uint64_t>(take_word(line), 16);
      take_word(line);  // The permissions.
      const auto offset = leading_integer<std::uint64_t>(take_word(line), 16);
      take_word(line);  // The device.
      take_word(line);  // The inode.
      if (!line.starts_with('/')) continue;
      if (offset == 0) base = begin;
      if (address < begin || address >= end) continue;
      const std::string path{line};
      const auto within = is_position_independent(path) ? address - base : address;
      return fmt::format("{} ({}+{:#x})", function_in(path, within).value_or("unknown"), path,
                         within);
    }
    return fmt::format("unknown ({:#x})", address);
  }

  static bool is_position_independent(const std::string& path) {
    Elf64_Ehdr header{};
    std::ifstream{path}.read(reinterpret_cast<char*>(&header), sizeof header);
    return header.e_type != ET_EXEC;
  }

  child_exit end_;
  int pid_;
  crash_trace trace_;
};

}  // namespace stint::detail
