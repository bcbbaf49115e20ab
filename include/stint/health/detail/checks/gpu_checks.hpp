#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>

#include <stint/health/detail/checks/check_target.hpp>
#include <stint/health/detail/checks/expectations.hpp>
#include <stint/health/detail/monitor/fabric_status.hpp>
#include <stint/health/detail/monitor/gpu_sensor.hpp>

// The checks of what the driver reports on GPUs and NVLinks, for `check_host`. They run no kernel.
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

}  // namespace stint::detail
