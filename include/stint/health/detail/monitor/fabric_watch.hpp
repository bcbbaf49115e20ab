#pragma once

#include <fmt/core.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/time.hpp>
#include <stint/health/detail/monitor/fabric_status.hpp>
#include <stint/health/finding.hpp>

namespace stint::detail {

/// Reports the changes of one GPU's NVLink fabric to the monitor. A fabric that goes down gets
/// `timeout` to recover before the host is suspected.
class fabric_watch {
 public:
  fabric_watch(std::string uuid, seconds timeout)
      : uuid_{std::move(uuid)}, timeout_{timeout}, last_{fabric_status::read(uuid_)} {}

  std::vector<finding> poll() {
    using enum fabric_status::condition;
    const auto before = std::exchange(last_, fabric_status::read(uuid_));
    if (!last_.is_down()) deadline_.reset();
    if (last_.is_down() && !before.is_down()) deadline_ = deadline_after(timeout_);

    if (last_.state != before.state && (last_.is_transient() || last_.state == degraded)) {
      return {{last_.state == degraded ? "throttling" : fabric_check, last_.evidence,
               last_.state == draining ? remedy::restart : remedy::ignore}};
    }
    if (!deadline_ || clock::now() < *deadline_) return {};
    deadline_.reset();
    return {{fabric_check, fmt::format("{}, after {:g} s", last_.evidence, timeout_.count()),
             remedy::evict}};
  }

 private:
  std::string uuid_;
  seconds timeout_;
  fabric_status last_;
  std::optional<instant> deadline_;
};

}  // namespace stint::detail
