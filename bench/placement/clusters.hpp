#pragma once

#include <algorithm>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <stint/topology/slot.hpp>

// Made-up clusters, and faults in them.
namespace clusters {

using stint::topology::slot;

class dice {
 public:
  explicit dice(unsigned seed) : engine_{seed} {}

  /// With both ends. The same on every platform, which the standard's distributions are not.
  int between(int least, int most) {
    return least + static_cast<int>(engine_() % (most - least + 1));
  }
  bool one_in(int odds) { return between(1, odds) == 1; }

  template <class T>
  const T& one_of(const std::vector<T>& all) {
    return all[between(0, static_cast<int>(all.size()) - 1)];
  }

  void shuffle(std::vector<slot>& slots) {
    for (auto at = static_cast<int>(slots.size()) - 1; at > 0; --at)
      std::swap(slots[at], slots[between(0, at)]);
  }

 private:
  std::mt19937 engine_;
};

inline std::string numbered(std::string prefix, int number) {
  return prefix += std::to_string(number);
}

struct recipe {
  int most_slots;
  std::vector<int> host_sizes;
  bool splits_domains = false;  ///< Their hosts may hang from different switches.
  int most_hosts = 1000;
};

/// Domains of one to four hosts, hosts without one, and paths of none to three switches. Neither
/// the names nor the order of the slots follow the tree.
inline std::vector<slot> random_cluster(dice& roll, const recipe& shape) {
  const int depth = roll.between(0, 3);
  const auto random_path = [&] {
    std::vector<std::string> path;
    for (int left = roll.one_in(5) ? roll.between(0, depth) : depth; left > 0; --left) {
      path.push_back(numbered(path.empty() ? "s" : path.back(), roll.between(0, 1)));
    }
    return path;
  };
  std::vector<slot> slots;
  for (int domain = 0, hosts = 0;; ++domain) {
    stint::topology::location where{roll.one_in(4) ? "" : numbered("d", domain), random_path()};
    for (int left = roll.between(1, 4); left > 0; --left) {
      const int size = roll.one_of(shape.host_sizes);
      if (std::ssize(slots) + size > shape.most_slots || hosts == shape.most_hosts) {
        roll.shuffle(slots);
        return slots;
      }
      if (shape.splits_domains && roll.one_in(2)) where.switches = random_path();
      const auto name = numbered("n", ++hosts * 37 % 1009);
      for (int index = 0; index < size; ++index) slots.push_back({name, where, index});
    }
  }
}

/// Racks of 18 trays of 4 GPUs: 4 racks to a leaf, and 44 leaves to a spine. If it is worn, half of
/// the racks lack up to three trays, and one tray in 50 lacks a GPU.
inline std::vector<slot> nvl72_cluster(dice& roll, int gpus, bool is_worn) {
  std::vector<slot> slots;
  for (int rack = 0; std::ssize(slots) < gpus; ++rack) {
    const stint::topology::location where{
        numbered("rack", rack),
        {"core", numbered("spine", rack / 176), numbered("leaf", rack / 4)}};
    for (int tray = is_worn && roll.one_in(2) ? roll.between(1, 3) : 0; tray < 18; ++tray) {
      const auto name = numbered("tray", tray * 10000 + rack);
      for (int index = is_worn && roll.one_in(50) ? 1 : 0; index < 4; ++index)
        slots.push_back({name, where, index});
    }
  }
  slots.resize(gpus);
  return slots;
}

/// Notes each slot's rank, and then loses single slots and whole hosts.
inline std::vector<slot> after_faults(dice& roll, std::vector<slot> slots,
                                      const std::vector<int>& ranks, int faults) {
  for (auto& each : slots) each.previous_rank.reset();
  for (int rank = 0; const int each : ranks) slots[each].previous_rank = rank++;
  for (; faults > 0 && !slots.empty(); --faults) {
    const slot lost = roll.one_of(slots);
    const bool takes_host = roll.one_in(2);
    std::erase_if(slots, [&](const slot& each) {
      return each.host == lost.host && (takes_host || each.index == lost.index);
    });
  }
  return slots;
}

}  // namespace clusters
