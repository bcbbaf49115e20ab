#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/topology/placement.hpp>
#include <stint/topology/traffic.hpp>

namespace placing {

using stint::topology::request;
using stint::topology::slot;

/// A placement, and what the command says about it.
struct plan {
  /// A domain, or hosts without one that hang from the same switch.
  struct rack {
    std::string name;
    bool is_domain;
    std::vector<std::vector<int>> hosts{};  ///< The slots of each.
    int ranks = 0;
    int slots = 0;
  };

  plan(std::vector<slot> all, request asked)
      : slots{std::move(all)},
        wanted{std::move(asked)},
        placed{place(slots, wanted)},
        model{slots, wanted, size()},
        rank_of(slots.size(), -1) {
    for (int rank = 0; const int each : placed.ranks) rank_of[each] = rank++;
    if (wanted.previous_size > 0) moved = moved_ranks(slots, wanted, placed);
  }
  plan(const plan&) = delete;
  plan& operator=(const plan&) = delete;

  int size() const { return static_cast<int>(placed.ranks.size()); }

  /// The axes whose groups each lie in one confined run.
  std::vector<std::string> confined_axes() const {
    std::vector<std::string> names;
    for (const auto& each : model.axes()) {
      if (each.size > 1 && wanted.confined % (each.size * each.stride) == 0)
        names.push_back(each.name);
    }
    return names;
  }

  /// The slots that no confined run can use.
  int stranded() const { return static_cast<int>(slots.size()) - capacity(slots, wanted.confined); }

  /// What a scheduler that goes by name would give.
  std::vector<int> hostname_order() const {
    auto unlocated = slots;
    for (auto& each : unlocated) each.where = {};
    auto order = tree_order(unlocated);
    order.resize(placed.ranks.size());
    return order;
  }

  /// In the order of the switch tree.
  std::vector<rack> racks() const {
    std::vector<rack> found;
    for (const int number : tree_order(slots)) {
      const auto& [domain, switches] = slots[number].where;
      const bool is_domain = !domain.empty();
      auto name = domain;
      if (!is_domain && !switches.empty()) name = switches.back();
      if (found.empty() || found.back().name != name || found.back().is_domain != is_domain) {
        found.push_back({name, is_domain});
      }
      auto& last = found.back();
      if (last.hosts.empty() || slots[last.hosts.back().front()].host != slots[number].host)
        last.hosts.emplace_back();
      last.hosts.back().push_back(number);
      last.ranks += rank_of[number] >= 0 ? 1 : 0;
      ++last.slots;
    }
    return found;
  }

  std::vector<slot> slots;
  request wanted;
  stint::topology::placement placed;
  stint::topology::traffic_model model;
  std::vector<int> rank_of;  ///< By slot, and -1 for a spare.
  std::optional<std::vector<int>> moved;
};

inline std::string label_of(const plan::rack& each) {
  if (each.is_domain) return each.name;
  return each.name.empty() ? "(none)" : std::string{"(none) at "} += each.name;
}

}  // namespace placing
