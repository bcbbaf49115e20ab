#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include <stint/core/detail/text.hpp>
#include <stint/core/environment.hpp>
#include <stint/topology/cluster.hpp>

namespace stint::detail {

/// The GPUs that the driver grants this process, as indices of the host's. The others have no UUID.
/// If no GPU has a UUID, no driver was asked, and all count.
inline std::vector<std::size_t> granted_gpus(const topology::host& host) {
  bool has_uuids = false;
  for (const auto& gpu : host.gpus) has_uuids |= !gpu.uuid.empty();
  std::vector<std::size_t> granted;
  for (std::size_t index = 0; index < host.gpus.size(); ++index) {
    if (!has_uuids || !host.gpus[index].uuid.empty()) granted.push_back(index);
  }
  return granted;
}

/// The GPUs in CUDA's order. Each entry of `CUDA_VISIBLE_DEVICES` is an index or the unique start
/// of a UUID, and the first entry that is neither ends the list.
inline std::vector<std::size_t> visible_gpus(const topology::host& host,
                                             const environment& variables) {
  auto granted = granted_gpus(host);
  const auto setting = variables.variables().find("CUDA_VISIBLE_DEVICES");
  if (setting == variables.variables().end()) return granted;
  std::vector<std::size_t> visible;
  for (const auto& entry : separated_by(',', setting->second)) {
    const auto number =
        integer_in<std::size_t>(entry.substr(0, entry.find_first_not_of("0123456789")));
    std::vector<std::size_t> meant;
    if (number && *number < granted.size()) meant.push_back(granted[*number]);
    for (const auto each : granted) {
      if (entry.starts_with("GPU-") && host.gpus[each].uuid.starts_with(entry))
        meant.push_back(each);
    }
    if (meant.size() != 1 || std::ranges::count(visible, meant[0]) > 0) break;
    visible.push_back(meant[0]);
  }
  return visible;
}

struct gpu_choice {
  std::size_t index;    ///< Among the host's.
  std::size_t ordinal;  ///< Among the visible.
};

/// Picks a GPU by local rank alone, so that a local rank has the same GPU and rail on every host.
inline std::optional<gpu_choice> choose_gpu(const topology::host& host, std::size_t local_rank,
                                            const environment& variables) {
  const auto visible = visible_gpus(host, variables);
  const bool are_its_own = visible.size() == 1 || variables.text("SLURM_GPUS_PER_TASK");
  if (visible.empty() || (local_rank >= visible.size() && !are_its_own)) return std::nullopt;
  const auto ordinal = local_rank % visible.size();
  return gpu_choice{visible[ordinal], ordinal};
}

}  // namespace stint::detail
