#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <stint/topology/detail/placement/mesh_fit.hpp>
#include <stint/topology/slot.hpp>

namespace stint::topology {

/// What the collectives of one axis send, in buffers.
struct axis_traffic {
  std::string name;
  std::vector<double> by_level;
  double off_rail = 0;  ///< The part that crosses the network between slots of different index.
};

/// Predicts traffic for any placement. Each group of each axis all-reduces one buffer on a ring in
/// rank order, so each of its n ranks sends 2 (n - 1) / n buffers to the next. A transfer counts at
/// the lowest level that joins its ends. The slots must outlive the model.
class traffic_model {
 public:
  static constexpr int host_level = 0;
  static constexpr int domain_level = 1;

  using rings = detail::ring_set;

  traffic_model(const std::vector<slot>& slots, const request& wanted, int size) : slots_{&slots} {
    for (const auto& each : slots) depth_ = std::max(depth_, detail::count_of(each.where.switches));
    const mesh ranks{0, size, wanted.axes, wanted.overlays};
    for (const auto& [name, count] : ranks.axes())
      axes_.push_back({name, count, ranks.stride_of(name)});
  }

  /// Outermost first, and those of the overlays last.
  const std::vector<rings>& axes() const { return axes_; }

  /// A host, a domain, each tier of switches from the leaves up, and last no known switch.
  int levels() const { return depth_ + 3; }

  std::string level_name(int level) const {
    if (level <= domain_level) return level == host_level ? "host" : "domain";
    return level == levels() - 1 ? "network" : std::string{"tier"} += std::to_string(level - 1);
  }

  /// Takes the indices of two slots.
  int level_between(int one, int other) const {
    const auto& from = (*slots_)[one];
    const auto& to = (*slots_)[other];
    if (from.host == to.host) return host_level;
    const auto& domain = from.where.nvlink_domain;
    if (!domain.empty() && domain == to.where.nvlink_domain) return domain_level;
    const auto parting = std::ranges::mismatch(from.where.switches, to.where.switches).in1;
    return levels() - 1 - static_cast<int>(parting - from.where.switches.begin());
  }

  /// Takes the index of each rank's slot.
  std::vector<axis_traffic> predict(const std::vector<int>& ranks) const {
    std::vector<axis_traffic> all;
    for (const auto& each : axes_) {
      axis_traffic sent{each.name, std::vector<double>(levels())};
      for (int rank = 0; rank < detail::count_of(ranks); ++rank) {
        const int from = ranks[rank];
        const int to = ranks[each.next(rank)];
        const int level = level_between(from, to);
        ++sent.by_level[level];
        if (level > domain_level && (*slots_)[from].index != (*slots_)[to].index) ++sent.off_rail;
      }
      const double buffers = 2.0 * (each.size - 1) / each.size;
      for (auto& hops : sent.by_level) hops *= buffers;
      sent.off_rail *= buffers;
      all.push_back(std::move(sent));
    }
    return all;
  }

 private:
  const std::vector<slot>* slots_;
  std::vector<rings> axes_;
  int depth_ = 0;
};

}  // namespace stint::topology
