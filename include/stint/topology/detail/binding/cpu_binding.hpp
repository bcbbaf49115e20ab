#pragma once

#include <sched.h>

#include <algorithm>
#include <array>
#include <climits>
#include <optional>
#include <vector>

#include <stint/core/detail/system.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/binding/distances.hpp>

// Chooses a rank's CPUs and memory, and restricts its threads to those CPUs.
namespace stint::detail {

/// The CPUs and memory of one rank. Empty if the process stays as it is.
struct numa_share {
  std::vector<int> cpus{};
  std::optional<int> memory_node{};
  std::size_t turn = 0;  ///< Its place among the ranks with the same share.
};

/// Chooses a rank's CPUs and memory. Ranks get whole NUMA nodes and share their cores. That needs
/// no agreement between processes, and a process that is bound already chooses the same again.
class cpu_choice {
 public:
  explicit cpu_choice(const topology::host& host) : host_{&host} {
    for (const auto& node : host.numa_nodes) {
      if (!node.cpus.empty()) usable_.push_back(&node);
      allowed_ += node.cpus.size();
    }
  }

  /// The usable node that is nearest to a GPU's.
  numa_share near(std::optional<int> home) const {
    if (!home || host_->numa_nodes.size() < 2) return {};
    std::size_t nearest = 0;
    int least = INT_MAX;
    for (std::size_t index = 0; index < usable_.size(); ++index) {
      const int id = usable_[index]->id;
      const int distance =
          id == *home ? 0 : distance_between_nodes(*host_, *home, id).value_or(INT_MAX);
      if (distance >= least) continue;
      least = distance;
      nearest = index;
    }
    // A cpuset that barely overlaps the node would leave the rank too few CPUs.
    if (least == INT_MAX || 2 * usable_.size() * usable_[nearest]->cpus.size() < allowed_)
      return {};
    return share_of(nearest, nearest + 1);
  }

  /// For a rank without a GPU. `size` is 0 if it is unknown.
  numa_share spread(std::size_t rank, std::size_t size) const {
    const auto nodes = usable_.size();
    if (nodes < 2 || size == 1 || may_be_private(size)) return {};
    const auto first = size == 0 ? rank % nodes : rank * nodes / size;
    const auto end = size == 0 ? first : (rank + 1) * nodes / size;
    auto share = share_of(first, std::max(end, first + 1));
    const auto first_rank_there = (first * size + nodes - 1) / nodes;
    share.turn = size == 0 ? rank / nodes : rank - first_rank_there;
    return share;
  }

 private:
  /// Whether the launcher may have given each rank a cpuset of its own, of which binding would
  /// leave a part idle.
  bool may_be_private(std::size_t size) const {
    const auto all = static_cast<std::size_t>(host_->hardware_threads.value_or(0));
    return allowed_ * std::max<std::size_t>(size, 2) <= all;
  }

  numa_share share_of(std::size_t first, std::size_t end) const {
    numa_share share;
    for (auto index = first; index < end; ++index) {
      const auto& cpus = usable_[index]->cpus;
      share.cpus.insert(share.cpus.end(), cpus.begin(), cpus.end());
    }
    std::ranges::sort(share.cpus);
    const auto& node = *usable_[first];
    if (end == first + 1 && node.memory_bytes.value_or(1) > 0) share.memory_node = node.id;
    return share;
  }

  const topology::host* host_;
  std::vector<const topology::numa_node*> usable_;
  std::size_t allowed_ = 0;
};

/// Restricts a thread to those of `cpus` that it may use already, if there are any. Returns whether
/// its affinity changed.
inline bool narrow_thread_to(pid_t thread, const std::vector<int>& cpus) {
  using cpu_mask = std::array<cpu_set_t, 8>;  // For the 8192 CPUs that Linux can have.
  constexpr auto size = sizeof(cpu_mask);
  cpu_mask given{};
  cpu_mask kept{};
  if (::sched_getaffinity(thread, size, given.data()) != 0) return false;
  for (const int each : cpus) {
    const auto cpu = static_cast<std::size_t>(each);
    if (CPU_ISSET_S(cpu, size, given.data())) CPU_SET_S(cpu, size, kept.data());
  }
  const int count = CPU_COUNT_S(size, kept.data());
  return count > 0 && count < CPU_COUNT_S(size, given.data()) &&
         ::sched_setaffinity(thread, size, kept.data()) == 0;
}

inline void narrow_process_to(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  narrow_thread_to(0, cpus);
  // A thread that is not yet restricted can start another, which this pass would miss.
  bool has_changed = true;
  for (int walk = 0; has_changed && walk < 8; ++walk) {
    has_changed = false;
    for (const auto& thread : names_in("/proc/self/task")) {
      has_changed |= narrow_thread_to(leading_integer<pid_t>(thread), cpus);
    }
  }
}

}  // namespace stint::detail
