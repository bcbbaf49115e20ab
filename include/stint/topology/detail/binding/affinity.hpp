#pragma once

#include <sched.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <vector>

namespace stint::detail {

/// Restricts a thread to those of `cpus` that it may use already, if there are any. Returns whether
/// its affinity changed.
inline bool narrow_thread_to(pid_t thread, const std::vector<int>& cpus) {
  using cpu_mask = std::array<cpu_set_t, 8>;  // For the 8192 CPUs that Linux can have.
  constexpr auto size = sizeof(cpu_mask);
  cpu_mask given{};
  cpu_mask kept{};
  if (::sched_getaffinity(thread, size, given.data()) != 0) return false;
  for (const int each : cpus) {
    const auto cpu = static_cast<std::size_t>(each);
    if (CPU_ISSET_S(cpu, size, given.data())) CPU_SET_S(cpu, size, kept.data());
  }
  const int count = CPU_COUNT_S(size, kept.data());
  return count > 0 && count < CPU_COUNT_S(size, given.data()) &&
         ::sched_setaffinity(thread, size, kept.data()) == 0;
}

inline void narrow_process_to(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  narrow_thread_to(0, cpus);
  // A thread that is not yet restricted can start another, which this pass would miss.
  bool has_changed = true;
  for (int walk = 0; has_changed && walk < 8; ++walk) {
    has_changed = false;
    std::error_code problem;
    for (std::filesystem::directory_iterator task{"/proc/self/task", problem}, end; task != end;
         task.increment(problem)) {
      const auto thread = std::strtol(task->path().filename().c_str(), nullptr, 10);
      has_changed |= narrow_thread_to(static_cast<pid_t>(thread), cpus);
    }
  }
}

}  // namespace stint::detail
