#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include <stint/elastic/detail/membership/heartbeat_file.hpp>

namespace stint::detail {

/// Tells the launcher when one of its processes is frozen: the thread that sends the process's
/// heartbeats has stopped, while the job lives on without it. A process that is only cut off from
/// the network still beats, and a job whose processes have all stopped is taken to be suspended.
class freeze_detector {
 public:
  /// For the process's `local_heartbeat::variable`.
  std::string path() const {
    return "/proc/" + std::to_string(::getpid()) + "/fd/" + std::to_string(file_.get());
  }

  /// Call it about once a second. Gives the length of the freeze, once. `sign_of_life` keeps
  /// changing while the job lives, is empty if it cannot be read, and is asked only late in a
  /// silence.
  std::optional<seconds> check(const std::function<std::string()>& sign_of_life,
                               instant now = clock::now()) {
    local_heartbeat beat;
    if (::pread(file_.get(), &beat, sizeof beat, 0) != std::int64_t{sizeof beat}) return {};
    const seconds timeout{beat.timeout};
    const bool was_launcher_frozen = now - std::exchange(last_check_, now) > timeout / 2;
    if (std::exchange(count_, beat.count) != beat.count || was_launcher_frozen) {
      silent_since_ = now;
      first_sign_.clear();
      went_on_at_.reset();
    }
    const seconds silence = now - silent_since_;
    if (beat.timeout <= 0 || silence < timeout / 2 || has_reported_) return {};
    if (!went_on_at_) {
      const auto sign = sign_of_life();
      if (first_sign_.empty()) first_sign_ = sign;
      if (!sign.empty() && sign != first_sign_) went_on_at_ = now;
    }
    // The processes of a suspended job do not all wake at once.
    has_reported_ = silence >= timeout && went_on_at_ && now - *went_on_at_ >= timeout / 4;
    return has_reported_ ? std::optional{silence} : std::nullopt;
  }

 private:
  unique_fd file_{::memfd_create(local_heartbeat::file_name, MFD_CLOEXEC)};
  std::uint64_t count_ = 0;
  instant last_check_;
  instant silent_since_;
  std::string first_sign_;
  std::optional<instant> went_on_at_;  ///< When the job was first seen to live without it.
  bool has_reported_ = false;
};

}  // namespace stint::detail
