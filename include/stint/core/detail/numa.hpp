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

namespace stint::detail {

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
inline std::optional<int> nearest_node_with_cpus(
    int node, const std::string& sysfs = "/sys/devices/system/node") {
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

/// One node, as the kernel's memory policies take it.
class node_mask {
 public:
  explicit node_mask(int node) : words_(static_cast<std::size_t>(node) / word_bits + 1) {
    words_.back() = 1UL << (static_cast<std::size_t>(node) % word_bits);
  }

  const unsigned long* data() const { return words_.data(); }
  std::size_t bound() const { return words_.size() * word_bits + 1; }

 private:
  static constexpr std::size_t word_bits = CHAR_BIT * sizeof(unsigned long);
  std::vector<unsigned long> words_;
};

/// Asks for untouched pages to come from `node`. A container may forbid that, which costs only
/// speed.
inline void prefer_node(std::span<std::byte> pages, int node) {
  const node_mask mask{node};
  ::syscall(SYS_mbind, pages.data(), pages.size(), MPOL_PREFERRED, mask.data(), mask.bound(), 0);
}

/// The same for all that this thread and its later threads touch, unless the thread has a policy
/// already, as under numactl.
inline void prefer_node(int node) {
  int policy = MPOL_DEFAULT;
  ::syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL);
  const node_mask mask{node};
  if (policy == MPOL_DEFAULT)
    ::syscall(SYS_set_mempolicy, MPOL_PREFERRED, mask.data(), mask.bound());
}

}  // namespace stint::detail
