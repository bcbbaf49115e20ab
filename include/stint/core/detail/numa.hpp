#pragma once

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <span>
#include <string>
#include <vector>

// Reads the NUMA layout and sets memory policies, so that host buffers lie near their GPU.
namespace stint::detail {

inline constexpr const char* node_sysfs = "/sys/devices/system/node";

/// Reads a list such as `0-1,4`.
inline std::vector<int> read_node_list(const std::string& path) {
  std::vector<int> nodes;
  std::ifstream file{path};
  // The end of a range reads as a negative number.
  for (int number = 0; file >> number;) {
    for (int node = number < 0 ? nodes.back() + 1 : number; node <= std::abs(number); ++node) {
      nodes.push_back(node);
    }
    if (file.peek() == ',') file.ignore();
  }
  return nodes;
}

/// The node with processors that is nearest to `node`. On GB200 a GPU's own node is its HBM, which
/// is no place for a copy that should outlive the GPU.
inline std::optional<int> nearest_node_with_cpus(int node, const std::string& sysfs = node_sysfs) {
  const auto with_cpus = read_node_list(sysfs + "/has_cpu");
  std::ifstream distances{sysfs + "/node" + std::to_string(node) + "/distance"};
  std::optional<int> nearest;
  int least = INT_MAX;
  for (const int other : read_node_list(sysfs + "/online")) {
    int distance = 0;
    if (!(distances >> distance)) break;
    if (distance >= least || std::ranges::count(with_cpus, other) == 0) continue;
    least = distance;
    nearest = other;
  }
  return nearest;
}

/// The nodes that have memory and no processors. On Grace those are the GPUs' memory.
inline std::vector<int> nodes_without_cpus(const std::string& sysfs = node_sysfs) {
  auto nodes = read_node_list(sysfs + "/has_memory");
  for (const int each : read_node_list(sysfs + "/has_cpu")) std::erase(nodes, each);
  return nodes;
}

/// Nodes, as the kernel's memory policies take them.
class node_mask {
 public:
  explicit node_mask(const std::vector<int>& nodes) {
    for (const int node : nodes) {
      const auto bit = static_cast<std::size_t>(node);
      words_.resize(std::max(words_.size(), bit / word_bits + 1));
      words_[bit / word_bits] |= 1UL << (bit % word_bits);
    }
  }

  const unsigned long* data() const { return words_.data(); }
  std::size_t bound() const { return words_.size() * word_bits + 1; }

 private:
  static constexpr std::size_t word_bits = CHAR_BIT * sizeof(unsigned long);
  std::vector<unsigned long> words_;
};

/// Makes pages that do not exist yet come only from nodes with processors, and from `home` first. A
/// mere preference would spill into a GPU's memory. If the pages map a file in memory, the file
/// keeps the policy, and `fallocate` and `write` follow it. A container may forbid all this.
inline void bind_to_cpu_nodes(std::span<std::byte> pages, std::optional<int> home = {}) {
  const node_mask mask{read_node_list(std::string{node_sysfs}.append("/has_cpu"))};
  ::syscall(SYS_mbind, pages.data(), pages.size(), MPOL_BIND, mask.data(), mask.bound(), 0);
  // Before Linux 5.17 the first choice is the calling thread's node.
  constexpr long set_mempolicy_home_node = 450;
  if (home) ::syscall(set_mempolicy_home_node, pages.data(), pages.size(), long{*home}, 0UL);
}

/// Asks for all that this thread and its later threads touch to come from `node`, unless the thread
/// has a policy already, as under numactl.
inline void prefer_node(int node) {
  int policy = MPOL_DEFAULT;
  ::syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL);
  const node_mask mask{std::vector{node}};
  if (policy == MPOL_DEFAULT)
    ::syscall(SYS_set_mempolicy, MPOL_PREFERRED, mask.data(), mask.bound());
}

}  // namespace stint::detail
