#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>

#include <stint/core/detail/posix.hpp>
#include <stint/core/environment.hpp>
#include <stint/core/time.hpp>

// The file in memory through which a process shows its launcher that it is not frozen.
namespace stint::detail {

struct local_heartbeat {
  static constexpr const char* variable = "STINT_HEARTBEAT_FILE";
  static constexpr const char* file_name = "stint-heartbeat";

  std::uint64_t count = 0;
  double timeout = 0;  ///< The silence that means a freeze, in seconds. 0 while none would.
};

/// The process's end of the file. Without a launcher it does nothing.
class heartbeat_writer {
 public:
  explicit heartbeat_writer(seconds heartbeat_timeout) : heartbeat_timeout_{heartbeat_timeout} {
    const auto path = environment::of_process().text(local_heartbeat::variable).value_or("");
    // In another pid namespace, the path may name anything.
    std::error_code problem;
    const auto target = std::filesystem::read_symlink(path, problem).string();
    if (target.starts_with(std::string{"/memfd:"} + local_heartbeat::file_name))
      file_ = unique_fd{::open(path.c_str(), O_WRONLY | O_CLOEXEC)};
  }

  heartbeat_writer(const heartbeat_writer&) = delete;
  heartbeat_writer& operator=(const heartbeat_writer&) = delete;
  ~heartbeat_writer() { stop(); }

  /// Call it at least five times in each heartbeat timeout.
  void beat(instant now) {
    if (!file_ || now < next_beat_) return;
    next_beat_ = deadline_after(heartbeat_timeout_ / 10, now);
    write({++count_, std::max(3 * heartbeat_timeout_, shortest_timeout).count()});
  }

  /// The process has left its job, and may go on with other work.
  void stop() {
    if (file_) write({});
    file_ = unique_fd{};
  }

 private:
  /// A process that is leaving does not beat while it writes its last events and its dump.
  static constexpr seconds shortest_timeout{10};

  void write(const local_heartbeat& beat) const {
    [[maybe_unused]] const auto written = ::pwrite(file_.get(), &beat, sizeof beat, 0);
  }

  seconds heartbeat_timeout_;
  unique_fd file_;
  std::uint64_t count_ = 0;
  instant next_beat_;
};

}  // namespace stint::detail
