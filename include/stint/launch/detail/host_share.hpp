#pragma once

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdint>
#include <optional>
#include <string>

#include <stint/core/detail/system.hpp>
#include <stint/topology/discovery.hpp>
#include <stint/topology/outer_launcher.hpp>

namespace stint::detail {

inline std::optional<int> processes_asked_by(const outer_launcher& outer,
                                             const environment& variables) {
  if (!outer.processes) return std::nullopt;
  if (outer.processes != "auto" && outer.processes != "gpu") {
    return variables.number<int>("PET_NPROC_PER_NODE");
  }
  const auto gpus = std::ranges::count(topology::discover(variables).gpus, false,
                                       [](const auto& each) { return each.uuid.empty(); });
  if (gpus > 0) return static_cast<int>(gpus);
  throw config_error{"PET_NPROC_PER_NODE is " + *outer.processes +
                     ", but there is no GPU to count; give --processes"};
}

/// Fills in the settings that the user has left to an outer launcher, such as srun or torchrun,
/// which runs `stint run` on each host: the ranks, this host's share of them, and its address.
inline environment with_host_share(environment variables) {
  const auto outer = outer_launcher::of(variables);
  if (outer.local_copies > 1) {
    throw config_error{outer.name + " has started " + std::to_string(outer.local_copies) +
                       " launchers on this host; start one, or start the program itself"};
  }
  auto ranks = variables.number<int>("STINT_RANKS");
  auto processes = variables.number<int>("STINT_PROCESSES");
  if (!processes) processes = processes_asked_by(outer, variables);
  const int hosts = outer.name == "torchrun" && !variables.text("RANK") ? 1 : outer.copies;
  const auto processes_on = [&](std::int64_t count) {
    return static_cast<int>(std::clamp<std::int64_t>(*processes * count, 0, INT_MAX));
  };
  if (!ranks && processes && !outer.name.empty() && hosts > 0) {
    ranks = processes_on(hosts);
    if (outer.fewest_copies > 0 && !variables.text("STINT_MIN"))
      variables.set("STINT_MIN", std::to_string(processes_on(outer.fewest_copies)));
  }
  if (!ranks) throw config_error{"--ranks is required; see --help"};
  if (!processes && hosts == 0) {
    throw config_error{outer.name + " does not tell its size, so give --processes"};
  }
  variables.set("STINT_RANKS", std::to_string(*ranks));
  variables.set("STINT_PROCESSES",
                std::to_string(processes ? *processes : (*ranks - 1) / hosts + 1));
  variables.set("STINT_LOCAL_RANK", "0");
  if (outer.spans_hosts && !variables.text("STINT_ADDRESS")) variables.set("STINT_ADDRESS", "auto");
  return variables;
}

/// srun and mpirun bind what they start as if it were one rank, and its processes inherit that.
inline std::optional<std::string> binding_warning(const environment& variables,
                                                  std::int64_t processes) {
  const auto outer = outer_launcher::of(variables).name;
  if (processes < 2 || (outer != "srun" && outer != "mpirun")) return std::nullopt;
  std::array<cpu_set_t, 8> mask{};
  if (::sched_getaffinity(0, sizeof mask, mask.data()) != 0) return std::nullopt;
  const int allowed = CPU_COUNT_S(sizeof mask, mask.data());
  const auto granted = variables.text("SLURM_JOB_CPUS_PER_NODE");
  const auto online = ::sysconf(_SC_NPROCESSORS_ONLN);
  const auto cpus = granted ? std::min(leading_integer<long>(*granted), online) : online;
  if (2L * allowed > cpus) return std::nullopt;
  return fmt::format(
      "warning: {} has bound this launcher, and so all its {} processes, to {} of {} CPUs; give it "
      "{}",
      outer, processes, allowed, cpus,
      outer == "srun" ? "--cpu-bind=none and all CPUs of the node" : "--bind-to none");
}

}  // namespace stint::detail
