#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/health/detail/monitor/xids.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/discovery/nvml_library.hpp>

namespace stint::detail {

/// Reports what NVML knows of one GPU's health, for the monitor and the `gpu_state` check.
class gpu_sensor {
 public:
  /// `takes_xids` is for a process that cannot read the kernel's log, which says more.
  gpu_sensor(topology::gpu gpu, bool takes_xids) : gpu_{std::move(gpu)} {
    if (!takes_xids || nvml_.started != nvml::success || find() != nvml::success) return;
    if (nvml_.make_events(&events_) == nvml::success)
      nvml_.watch(device_, nvml::xid_event, events_);
  }

  ~gpu_sensor() {
    if (events_ != nullptr) nvml_.free_events(events_);
  }

  /// What has gone wrong since the last call, or at the first, all that is wrong.
  std::vector<finding> poll() {
    std::vector<finding> found;
    if (nvml_.started != nvml::success) return found;
    const auto report = [&](bool holds, const char* check, const std::string& what, remedy advice) {
      if (!holds) {
        reported_.erase(what);
      } else if (reported_.insert(what).second) {
        found.push_back({check, fmt::format("GPU {} {}", gpu_.pci.address, what), advice});
      }
    };
    auto status = find();
    std::uint64_t errors = 0;
    if (status == nvml::success) {
      status =
          nvml_.ecc_errors(device_, /*uncorrected*/ 1, /*since the driver started*/ 0, &errors);
    }
    const bool is_lost = status == nvml::gpu_is_lost || status == nvml::reset_required;
    report(is_lost, "gpu_lost", "does not answer", remedy::evict);
    if (is_lost || device_ == nullptr) return found;

    const auto action = nvml_.recovery_action_of(device_);
    const bool needs_reboot = action == nvml::recovery_action::reboot;
    report(needs_reboot, "gpu_recovery", "needs a reboot of its node", remedy::evict);
    report(needs_reset(action) && !needs_reboot, "gpu_recovery", "needs a reset", remedy::evict);

    // Old errors were contained, or else a remapping is pending.
    const bool is_first = !std::exchange(has_polled_, true);
    report(errors > 0, "ecc", fmt::format("has had {} uncorrectable ECC errors", errors),
           is_first ? remedy::ignore : remedy::restart);
    unsigned rows = 0;
    unsigned is_pending = 0;
    unsigned has_failed = 0;
    nvml_.remapped_rows(device_, &rows, &rows, &is_pending, &has_failed);
    report(is_pending != 0, "row_remap", "needs a reset to remap a row of memory", remedy::evict);
    report(has_failed != 0, "row_remap", "has failed to remap a row of memory", remedy::evict);
    // The software power cap is left out, since a busy GPU is often at it.
    std::uint64_t reasons = 0;
    nvml_.slowdowns(device_, &reasons);
    report((reasons & 0x60U) != 0, "throttling", "is slowed down by heat", remedy::ignore);
    report((reasons & 0x88U) != 0, "throttling", "is slowed down by its hardware", remedy::ignore);
    take_xids(found);
    return found;
  }

 private:
  nvml::status find() { return nvml_.handle_of_uuid(gpu_.uuid.c_str(), &device_); }

  void take_xids(std::vector<finding>& into) const {
    std::map<int, int> times;
    nvml::event_data next{};
    for (int left = 1000; left > 0 && events_ != nullptr; --left) {
      if (nvml_.next_event(events_, &next, 0) != nvml::success) break;
      ++times[static_cast<int>(next.xid)];
    }
    for (const auto& [code, count] : times) {
      into.push_back(xid{code, gpu_.pci.address}.as_finding(count));
    }
  }

  topology::gpu gpu_;
  nvml::library nvml_;
  bool has_polled_ = false;
  nvml::device device_ = nullptr;
  nvml::event_set events_ = nullptr;
  std::set<std::string> reported_;
};

}  // namespace stint::detail
