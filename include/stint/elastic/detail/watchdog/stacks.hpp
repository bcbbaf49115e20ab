#pragma once

#include <dirent.h>
#include <execinfo.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/elastic/detail/watchdog/symbols.hpp>
#include <stint/elastic/dump.hpp>

namespace stint::detail {

/// Collects the stacks of this process's threads for a dump. Each thread unwinds its own, in a
/// handler of `stack_signal`, which is installed at the first use unless the application has one.
class stack_collector {
 public:
  /// The stack of thread `first`, and then those of the others that can run the application's code.
  static std::vector<thread_stack> take_all(int first) {
    const std::scoped_lock lock{mutex};
    std::vector<thread_stack> stacks{take(first)};
    const std::unique_ptr<DIR, int (*)(DIR*)> threads{::opendir("/proc/self/task"), ::closedir};
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the stream is this thread's own.
    while (const auto* entry = threads ? ::readdir(threads.get()) : nullptr) {
      const auto id = static_cast<int>(std::strtol(entry->d_name, nullptr, 10));
      if (id == 0 || id == first || stacks.size() == most_threads) continue;
      const auto name = name_of(id);
      if (!name.starts_with("stint-") || name == "stint-stream") stacks.push_back(take(id));
    }
    return stacks;
  }

 private:
  static constexpr std::size_t most_threads = 64;
  static constexpr int handler_frames = 2;

  static std::string file_of(int thread, const char* name) {
    return fmt::format("/proc/self/task/{}/{}", thread, name);
  }

  static std::string name_of(int thread) { return first_line_of(file_of(thread, "comm")); }

  static bool blocks_signal(int thread) {
    std::ifstream status{file_of(thread, "status")};
    for (std::string line; std::getline(status, line);) {
      if (!line.starts_with("SigBlk:")) continue;
      return (std::strtoull(&line[7], nullptr, 16) >> unsigned(stack_signal() - 1) & 1U) != 0;
    }
    return false;
  }

  static void unwind(int /*signal*/) {
    const int saved = errno;
    if (int self = ::gettid(); target_thread.compare_exchange_strong(self, 0)) {
      depth = ::backtrace(frames.data(), static_cast<int>(frames.size()));
    }
    errno = saved;
  }

  static bool has_handler() {
    struct sigaction action{};
    ::sigaction(stack_signal(), nullptr, &action);
    if (action.sa_handler != SIG_DFL) return action.sa_handler == unwind;
    ::backtrace(frames.data(), 1);  // Its first call loads the unwinder, which a handler must not.
    action.sa_handler = unwind;
    action.sa_flags = SA_RESTART;
    return ::sigaction(stack_signal(), &action, nullptr) == 0;
  }

  static bool has_answered_within(seconds limit) {
    const auto deadline = deadline_after(limit);
    while (depth < 0 && clock::now() < deadline) std::this_thread::sleep_for(seconds{5e-4});
    return depth >= 0;
  }

  /// Has a thread unwind into `frames`. Gives the reason if it did not, and otherwise null.
  static const char* interrupt(int thread) {
    if (depth < 0) return "no stack: another thread is stuck in the unwinder";
    if (!has_handler()) return "no stack: the application handles SIGRTMAX-3";
    if (blocks_signal(thread)) return "no stack: the thread blocks SIGRTMAX-3";
    depth = -1;
    target_thread = thread;
    ::syscall(SYS_tgkill, ::getpid(), thread, stack_signal());
    if (has_answered_within(seconds{0.5})) return nullptr;
    if (target_thread.exchange(0) == 0) {
      return has_answered_within(seconds{1}) ? nullptr : "no stack: the unwinder is stuck";
    }
    depth = 0;
    return "no stack: the thread takes no signal";
  }

  static thread_stack take(int thread) {
    thread_stack stack{name_of(thread)};
    if (const auto* problem = interrupt(thread)) {
      stack.frames = {problem, "in the kernel at " + first_line_of(file_of(thread, "wchan"))};
      return stack;
    }
    for (int level = handler_frames; level < depth; ++level) {
      // All but the first are return addresses, which can lie just past their function.
      const auto* address = static_cast<const char*>(frames[std::size_t(level)]);
      stack.frames.push_back(function_at(address - (level > handler_frames ? 1 : 0)));
    }
    return stack;
  }

  inline static std::mutex mutex;
  inline static std::atomic<int> target_thread = 0;
  inline static std::atomic<int> depth = 0;  ///< Negative while a thread has yet to answer.
  inline static std::array<void*, 64> frames{};
};

}  // namespace stint::detail
