#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <stint/core/time.hpp>
#include <stint/health/finding.hpp>
#include <stint/topology/detail/discovery/nvml_library.hpp>

// Reads the state of a GPU's NVLink fabric, waits for it to settle, and reports its changes.
namespace stint::detail {

/// The name of the check, and of the findings, about a GPU's NVLink fabric.
inline constexpr const char* fabric_check = "nvlink";

/// What the driver says of a GPU's NVLink fabric at one moment.
///
/// After an NVLink fault the driver asks for peer traffic to end, probes the fabric again, and then
/// waits for new routes. Healthy GPUs of the domain go through those states too.
struct fabric_status {
  /// From the best to the worst. The states from `rerouting` on are transient, if all goes well.
  enum class condition : std::uint8_t {
    absent,  ///< There is no fabric, or no driver to ask.
    ready,
    degraded,   ///< It works with less bandwidth, perhaps until a repair.
    excluded,   ///< The GPU stays out of it until it is reset or repaired.
    rerouting,  ///< It works, at limited capacity.
    down,       ///< No new communicator can use it.
    draining,   ///< It stays down until the processes that use it have ended.
  };

  condition state = condition::absent;
  std::string evidence{};

  bool is_transient() const { return state >= condition::rerouting; }
  bool is_down() const { return state >= condition::down; }
  bool is_usable() const { return !is_down() && state != condition::excluded; }

  /// Of the GPU with that UUID, or the worst of the host's.
  static fabric_status read(const std::string& uuid = {}) {
    const nvml::library driver;
    if (driver.started != nvml::success) return {};
    nvml::device gpu = nullptr;
    if (!uuid.empty()) {
      const bool answers = driver.handle_of_uuid(uuid.c_str(), &gpu) == nvml::success;
      return answers ? read(driver, gpu) : fabric_status{};
    }
    fabric_status worst;
    unsigned count = 0;
    driver.count(&count);
    for (unsigned index = 0; index < count; ++index) {
      if (driver.handle(index, &gpu) != nvml::success) continue;
      if (auto each = read(driver, gpu); each.state > worst.state) worst = std::move(each);
    }
    return worst;
  }

  static fabric_status read(const nvml::library& driver, nvml::device gpu) {
    const auto [found, words] = classify(driver, gpu);
    if (found <= condition::ready) return {found};
    nvml::pci_info pci{};
    driver.pci(gpu, &pci);
    return {found, fmt::format("GPU {} {}", pci.address(), words)};
  }

 private:
  static std::pair<condition, const char*> classify(const nvml::library& driver, nvml::device gpu) {
    using enum condition;
    const auto action = driver.recovery_action_of(gpu);
    if (action == nvml::recovery_action::drain_p2p)
      return {draining, "waits for its peer traffic to end"};
    if (action == nvml::recovery_action::recover_imex) return {down, "waits for its IMEX domain"};
    if (needs_reset(action)) return {excluded, "cannot use its fabric before a reset"};

    nvml::fabric_info info{};
    if (driver.query_fabric(gpu, info) != nvml::success) return {absent, ""};
    if (info.state.stage == nvml::fabric_not_supported) return {absent, ""};
    if (info.state.stage != nvml::fabric_completed) return {down, "has not joined its fabric yet"};
    if (info.state.outcome != nvml::success) {
      return {info.state.outcome == nvml::not_supported ? excluded : down,
              "has not joined its fabric"};
    }
    if (info.is_unhealthy()) return {down, "has an unhealthy fabric"};
    if (info.has(nvml::fabric_info::route_recovery))
      return {rerouting, "waits for its fabric's routes to recover"};
    if (info.has(nvml::fabric_info::degraded_bandwidth))
      return {degraded, "has a fabric with degraded bandwidth"};
    if (info.health_summary == nvml::fabric_info::limited_capacity)
      return {rerouting, "has a fabric with limited capacity"};
    return {ready, ""};
  }
};

/// Polls the fabric of that GPU, or of all, until its state is not transient or `timeout` is over.
/// `goes_on` gets each transient state and the time waited so far, and can end the wait.
inline fabric_status await_fabric(
    const std::string& uuid, seconds timeout,
    const std::function<bool(const fabric_status&, seconds waited)>& goes_on) {
  const auto start = clock::now();
  for (seconds waited{};; waited = elapsed_since(start)) {
    auto status = fabric_status::read(uuid);
    if (!status.is_transient() || waited >= timeout || !goes_on(status, waited)) return status;
    std::this_thread::sleep_for(seconds{0.25});
  }
}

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
