#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include <stint/core/environment.hpp>
#include <stint/core/time.hpp>

// What Linux tells about this host and its processes.
namespace stint::detail {

inline std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

/// The name that this host goes by in a job.
inline std::string configured_host_name(const environment& variables) {
  return variables.text("STINT_HOST")
      .value_or(variables.text("SLURMD_NODENAME").value_or(host_name()));
}

inline std::string first_line_of(const std::string& path) {
  std::string line;
  std::ifstream file{path};
  std::getline(file, line);
  return line;
}

/// The names in a folder, in no order, as far as it can be read. `failure` gets why it cannot.
inline std::vector<std::string> names_in(const std::string& folder,
                                         std::error_code* failure = nullptr) {
  std::vector<std::string> names;
  std::error_code problem;
  for (std::filesystem::directory_iterator entry{folder, problem}, end; !problem && entry != end;
       entry.increment(problem)) {
    names.push_back(entry->path().filename());
  }
  if (failure != nullptr) *failure = problem;
  return names;
}

/// Equal for two processes exactly if they share a running kernel and its namespace of that
/// `kind`. Empty where /proc does not tell.
inline std::string namespace_identity(const std::string& kind) {
  const auto boot = first_line_of("/proc/sys/kernel/random/boot_id");
  struct stat status{};
  if (boot.empty() || ::stat(("/proc/self/ns/" + kind).c_str(), &status) != 0) return {};
  return boot + "/" + std::to_string(status.st_ino);
}

struct process_status {
  bool zombie = false;
  int parent = 0;
  bool has_terminal = false;
  std::string start_time;
};

inline std::optional<process_status> status_of(int pid) {
  // Not /proc/PID/stat, which an emulator makes up for a process that asks about itself.
  const auto line =
      first_line_of("/proc/" + std::to_string(pid) + "/task/" + std::to_string(pid) + "/stat");
  const auto name_end = line.rfind(')');
  if (name_end == std::string::npos) return std::nullopt;
  std::istringstream fields{line.substr(name_end + 1)};
  std::string run_state;
  std::string field;
  int parent = 0;
  int terminal = 0;
  fields >> run_state >> parent >> field >> field >> terminal;
  for (int number = 8; number <= 22; ++number) fields >> field;
  return process_status{run_state == "Z" || run_state == "X", parent, terminal != 0, field};
}

/// How long ago this process was started.
inline seconds process_age() {
  const auto self = status_of(::getpid());
  timespec since_boot{};
  if (!self || ::clock_gettime(CLOCK_BOOTTIME, &since_boot) != 0) return {};
  const auto started = std::stod(self->start_time) / static_cast<double>(::sysconf(_SC_CLK_TCK));
  return std::chrono::seconds{since_boot.tv_sec} + std::chrono::nanoseconds{since_boot.tv_nsec} -
         seconds{started};
}

/// Identifies a process well enough to tell later that it is gone, although pids are reused.
struct process_mark {
  int pid = 0;
  std::string pid_namespace{};
  std::string start_time{};

  static process_mark of_self() {
    return {::getpid(), namespace_identity("pid"),
            status_of(::getpid()).value_or(process_status{}).start_time};
  }

  /// False for a process that this one cannot see.
  bool provably_dead() const {
    if (pid <= 0 || pid_namespace.empty() || pid_namespace != namespace_identity("pid")) {
      return false;
    }
    if (const auto now = status_of(pid)) return now->zombie || now->start_time != start_time;
    return ::kill(pid, 0) != 0 && errno == ESRCH;
  }
};

}  // namespace stint::detail
