#pragma once

#include <fmt/core.h>

#include <stint/core/detail/option_reader.hpp>
#include <stint/health/detail/checks/expectations.hpp>
#include <stint/health/options.hpp>

// Reads and checks the options of the health and corruption components.
namespace stint::detail {

inline check_depth read_check_depth(const environment& variables) {
  const auto depth = variables.text("STINT_CHECKS").value_or("quick");
  if (depth == "quick") return check_depth::quick;
  if (depth == "full") return check_depth::full;
  if (depth == "none") return check_depth::none;
  throw config_error{"the checks '" + depth + "' are not one of none, quick and full"};
}

inline health_options read_health_options(const environment& variables) {
  const option_reader read{variables};
  health_options health;
  health.checks.depth = read_check_depth(variables);
  read("EXPECT", health.checks.expect);
  read("KERNEL_LOG", health.checks.kernel_log);
  read("INFINIBAND_SYSFS", health.checks.infiniband_sysfs);
  read("MONITOR_INTERVAL", health.monitor_interval);
  read("STRAGGLER_FACTOR", health.straggler_factor);
  read("COMPARE_REPLICAS", health.compare_replicas);
  read("COMPARE_EVERY", health.compare_every);
  read("CHECKSUM_BUDGET", health.checksum_budget);
  read("REPLAY_SPIKES", health.replay_spikes);
  read("MAX_QUARANTINED", health.max_quarantined);
  read("ON_QUARANTINE", health.on_quarantine);
  read("FABRIC_TIMEOUT", health.fabric_timeout);
  read("SLOW_LINK_FACTOR", health.slow_link_factor);
  read("LINK_RETRY", health.link_retry);
  return health;
}

inline void validate(const health_options& health) {
  constexpr auto require = require_option;
  require(is_between(health.monitor_interval.count(), 0, 1e7),
          "the monitor's interval is not within 0 s to 1e7 s");
  require(is_between(health.fabric_timeout.count(), 0, 1e7),
          "the fabric timeout is not within 0 s to 1e7 s");
  require(
      is_between(health.straggler_factor, 0, 0) || is_between(health.straggler_factor, 1.05, 1e3),
      fmt::format("the straggler factor {:g} is neither 0 nor within 1.05 to 1000",
                  health.straggler_factor));
  require(health.compare_every >= 0, "the interval between comparisons cannot be negative");
  require(is_between(health.checksum_budget, 0, 1), "the checksum budget is not within 0 to 1");
  require(
      is_between(health.slow_link_factor, 0, 0) || is_between(health.slow_link_factor, 1.5, 1e6),
      "the slow link factor is neither 0 nor within 1.5 to 1e6");
  require(is_between(health.link_retry.count(), 1, 1e9), "the link retry is not within 1 to 1e9 s");
  require(health.policy != nullptr, "the health policy is empty");
  [[maybe_unused]] const expectations must_parse{health.checks.expect};
}

}  // namespace stint::detail
