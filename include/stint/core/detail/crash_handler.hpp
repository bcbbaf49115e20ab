#pragma once

#include <execinfo.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include <stint/core/detail/text.hpp>
#include <stint/core/environment.hpp>

namespace stint::detail {

/// What a process tells its launcher as a signal ends it. The text of its memory map follows.
struct crash_trace {
  static constexpr const char* file_name = "stint-crash";

  std::int32_t signal = 0;
  std::int32_t pid = 0;
  std::int32_t is_fault = 0;  ///< Whether an instruction has caused the signal, at `address`.
  std::int32_t depth = 0;
  const void* address = nullptr;
  std::array<char, 16> thread{};
  std::array<void*, 66> frames{};  ///< The first two are the handler's.
};

/// Under `stint run`, writes a `crash_trace` to the launcher's memory file when the process
/// crashes, and then lets the signal take its course. The launcher names the functions, since a
/// process in that state cannot be trusted to allocate.
class crash_handler {
 public:
  /// It leaves alone the signals that the program, a sanitizer or an interpreter handles.
  static void install() {
    const auto number = environment::of_process().text("STINT_CRASH_FD");
    if (!number || installer.exchange(::getpid()) != 0) return;
    file = integer_in<int>(*number).value_or(-1);
    ("/proc/self/fd/" + std::to_string(file)).copy(link.data(), link.size() - 1);
    if (!is_launchers_file()) return;
    ::backtrace(trace.frames.data(),
                1);  // Its first call loads the unwinder, which a handler must not.
    if (stack_t current{};
        ::sigaltstack(nullptr, &current) == 0 && current.ss_flags == SS_DISABLE) {
      current = {.ss_sp = spare_stack.data(), .ss_flags = 0, .ss_size = spare_stack.size()};
      ::sigaltstack(&current, nullptr);
    }
    for (const int each : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS}) {
      struct sigaction action{};
      if (::sigaction(each, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
      action.sa_sigaction = handle;
      action.sa_flags = SA_SIGINFO | SA_ONSTACK;
      sigfillset(&action.sa_mask);
      sigdelset(&action.sa_mask, SIGALRM);
      ::sigaction(each, &action, nullptr);
    }
  }

 private:
  /// The program may have closed the descriptor, and opened a file of its own under that number.
  static bool is_launchers_file() {
    constexpr std::string_view prefix = "/memfd:";
    std::array<char, 64> target{};
    if (::readlink(link.data(), target.data(), target.size() - 1) < 0) return false;
    const std::string_view name{target.data()};
    return name.starts_with(prefix) &&
           name.substr(prefix.size()).starts_with(crash_trace::file_name);
  }

  static void write_trace() {
    [[maybe_unused]] const auto written = ::pwrite(file, &trace, sizeof trace, 0);
  }

  static void write_memory_map() {
    const int map = ::open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    std::array<char, 1024> piece{};
    for (auto offset = static_cast<off_t>(sizeof trace);;) {
      const auto got = ::read(map, piece.data(), piece.size());
      if (got <= 0 || ::pwrite(file, piece.data(), static_cast<std::size_t>(got), offset) != got)
        return;
      offset += got;
    }
  }

  /// The unwinder can wait for a lock that the crashed thread holds, so an alarm ends the process.
  static void set_deadline() {
    std::signal(SIGALRM, SIG_DFL);
    sigset_t alarm_only;
    sigemptyset(&alarm_only);
    sigaddset(&alarm_only, SIGALRM);
    ::pthread_sigmask(SIG_UNBLOCK, &alarm_only, nullptr);
    ::alarm(5);
  }

  static void handle(int signal, siginfo_t* cause, void* /*context*/) {
    // A forked worker's crash is its parent's to deal with.
    if (::getpid() == installer && is_launchers_file()) {
      while (has_crashed.exchange(true)) ::pause();  // The first thread to crash ends the process.
      set_deadline();
      trace.signal = signal;
      trace.pid = ::getpid();
      trace.is_fault = cause->si_code > 0 ? 1 : 0;
      trace.address = cause->si_addr;
      ::prctl(PR_GET_NAME, trace.thread.data());
      write_trace();  // In case the unwinder crashes too.
      write_memory_map();
      trace.depth = ::backtrace(trace.frames.data(), static_cast<int>(trace.frames.size()));
      write_trace();
    }
    // The signal stays blocked until the handler returns, so a core dump shows the crash itself.
    std::signal(signal, SIG_DFL);
    ::raise(signal);
  }

  inline static std::atomic<pid_t> installer = 0;
  inline static std::atomic<bool> has_crashed = false;
  inline static int file = -1;
  inline static std::array<char, 32> link{};
  inline static crash_trace trace{};
  /// For the handler, when the thread that has installed it overflows its own.
  inline static std::array<std::byte, 128 << 10> spare_stack{};
};

}  // namespace stint::detail
