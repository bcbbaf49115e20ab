#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include <stint/health/detail/checks/check_target.hpp>
#include <stint/health/detail/checks/expectations.hpp>
#include <stint/health/detail/monitor/fabric_status.hpp>
#include <stint/health/detail/monitor/gpu_sensor.hpp>
#include <stint/health/detail/monitor/rdma_ports.hpp>

// The checks of what the drivers report, for `check_host`: on GPUs and NVLinks through NVML, and on
// RDMA ports through sysfs. They put no load on the hardware.
namespace stint::detail {

inline void check_gpu_state(check_result& result, const check_target& target,
                            const expectations& wanted) {
  const auto answers = [](const topology::gpu& each) { return !each.uuid.empty(); };
  const auto count = std::ranges::count_if(target.machine.gpus, answers);
  if (count > 0 || wanted.of("gpus")) {
    wanted.note_measured(result, "gpus", double(count), fmt::format("{} GPUs answer", count));
  }
  for (const auto& each : target.machine.unknowns) {
    if (!each.starts_with("NVML")) continue;
    // NVML does not say which one, so a process with a GPU of its own goes by that.
    if (each.find("GPU is lost") != std::string::npos) {
      result.note(target.ordinal ? check_status::warn : check_status::fail, each);
    } else if (count == 0) {
      result.note(check_status::skipped, each);
    }
  }
  for (const auto& gpu : target.gpus) {
    if (!answers(gpu)) continue;
    for (const auto& each : gpu_sensor{gpu, false}.poll())
      result.note(status_of(each), each.evidence);
  }
  if (result.detail.empty()) result.note(check_status::skipped, "there is no GPU");
}

inline void check_nvlink(check_result& result, const check_target& target,
                         const expectations& wanted) {
  using enum check_status;
  int most = 0;
  for (const auto& each : target.machine.gpus) most = std::max(most, each.nvlinks.value_or(0));
  std::string domain;
  for (const auto& gpu : target.gpus) {
    const auto name = "GPU " + gpu.pci.address;
    if (const int links = gpu.nvlinks.value_or(0); gpu.nvlinks || wanted.of("nvlinks")) {
      wanted.note_measured(result, "nvlinks", links,
                           fmt::format("{} has {} links up", name, links));
      if (links < most) result.note(warn, fmt::format("another has {}", most));
    }
    if (!gpu.fabric) continue;
    if (const auto now = fabric_status::read(gpu.uuid); !now.evidence.empty()) {
      result.note(now.is_usable() ? warn : fail, now.evidence);
    }
    if (domain.empty()) domain = gpu.fabric->domain();
  }
  if (!domain.empty()) {
    result.note(pass, "the domain is " + domain);
    if (target.machine.imex_channels.value_or(std::vector<int>{}).empty()) {
      result.note(warn, "there is no IMEX channel, which NCCL needs between hosts");
    }
  }
  if (result.detail.empty())
    result.note(wanted.of("nvlinks") ? fail : skipped, "there is no NVLink");
}

inline constexpr const char* no_port = "there is no RDMA port";

inline void check_ports(check_result& result, const std::vector<rdma_port>& ports,
                        const expectations& wanted) {
  using enum check_status;
  if (ports.empty()) return result.note(wanted.depend_on("rdma_ports") ? fail : skipped, no_port);
  std::map<std::string, std::map<double, std::string>> by_layer_and_rate;
  for (const auto& each : ports) {
    if (!each.is_active()) {
      result.note(warn, fmt::format("{} is {}", each.name(), each.state));
      continue;
    }
    auto& names = by_layer_and_rate[each.link_layer][each.gbit_per_s];
    names += (names.empty() ? "" : " ") + each.name();
  }
  for (const auto& [layer, by_rate] : by_layer_and_rate) {
    for (const auto& [rate, names] : by_rate) {
      result.note(rate < by_rate.rbegin()->first ? warn : pass,
                  fmt::format("{} at {:g} Gb/s: {}", layer, rate, names));
    }
  }
  const auto* count = wanted.of("roce_ports") ? "roce_ports" : "ports";
  const auto fabric =
      fabric_ports(ports, wanted.of(count).value_or(0), wanted.of("roce_ports").has_value());
  const auto rate = wanted.of("port_gbit");
  const auto good = std::ranges::count_if(fabric, [&](const rdma_port& each) {
    return each.is_active() && each.gbit_per_s >= rate.value_or(0);
  });
  const auto text = fmt::format("{} of {} ports are active{}{}", good, fabric.size(),
                                rate ? fmt::format(" at {:g} Gb/s or more", *rate) : "",
                                fabric.size() < ports.size() ? " in the compute fabric" : "");
  if (good == 0 && std::ranges::any_of(fabric, &rdma_port::awaits_manager))
    result.note(warn, no_subnet_manager);
  if (rate && good == 0) return result.note(fail, text);
  wanted.note_measured(result, count, double(good), text);
}

/// Only ever warns, since the counters run from the last reset, which may be long ago.
inline void check_port_counters(check_result& result, const std::vector<rdma_port>& ports) {
  if (ports.empty()) return result.note(check_status::skipped, no_port);
  for (const auto& port : ports) {
    for (const auto& [counter, value] : port.error_counters()) {
      if (value < (counter == "link_downed" ? 3U : 100U)) continue;
      result.note(check_status::warn, fmt::format("{} is {} on {}", counter, value, port.name()));
    }
  }
  if (result.detail.empty()) result.note(check_status::pass, "no port has flapped or erred much");
}

inline void check_partition_keys(check_result& result, const std::vector<rdma_port>& ports,
                                 const expectations& wanted) {
  using enum check_status;
  const auto needed = static_cast<std::uint64_t>(std::min(wanted.of("pkey").value_or(0), 65535.0));
  for (const auto& port : ports) {
    if (!port.is_active() || port.link_layer != "InfiniBand") continue;
    if (names_in(port.folder + "/pkeys").empty()) continue;
    const auto keys = port.partition_keys();
    std::string text;
    for (const auto key : keys) text += fmt::format(" {:#06x}", key);
    text = port.name() + " has" + (keys.empty() ? " no key" : text);
    const auto is_full = [](std::uint64_t key) { return (key & 0x8000U) != 0; };
    if (needed != 0 && std::ranges::count(keys, needed | 0x8000U) == 0) {
      result.note(fail, fmt::format("{}, but not {:#06x}", text, needed | 0x8000U));
    } else if (std::ranges::none_of(keys, is_full)) {
      result.note(warn, text + ", and limited members cannot reach each other");
    } else {
      result.note(pass, text);
    }
  }
  if (!result.detail.empty()) return;
  result.note(needed != 0 ? fail : skipped, "no active InfiniBand port has a table of keys");
}

}  // namespace stint::detail
