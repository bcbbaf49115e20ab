#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>

#include <stint/comm/detail/host/rank_tree.hpp>
#include <stint/comm/detail/host/schedule.hpp>

namespace stint::detail {

/// An all-reduce over a `rank_tree`: sums go `up` to their keepers, and results come `down` by the
/// same links. All ranks list the pieces in one order, so no pipe holds back what another awaits.
struct tree_passes {
  schedule up;
  schedule down;

  void add(std::span<std::byte> piece, const rank_tree::role& role) {
    std::optional<std::size_t> sum;
    for (const int child : role.children) {
      up.inflows.push_back({child, piece, piece.data(), sum});
      sum = up.inflows.size() - 1;
    }
    std::optional<std::size_t> result;
    if (role.parent) {
      up.outflows.push_back({*role.parent, piece, sum});
      down.inflows.push_back({*role.parent, piece});
      result = down.inflows.size() - 1;
    }
    for (const int child : role.children) down.outflows.push_back({child, piece, result});
  }

  /// A reduce-scatter and an all-gather in each group. Small data is cut less finely, which evens
  /// the load on the outer links first.
  void add_in_pieces(std::span<std::byte> data, const rank_tree& tree) {
    constexpr std::size_t least_bytes = std::size_t{8} << 10U;
    const auto needed = [](std::size_t total, std::size_t each) { return (total - 1) / each + 1; };
    const auto count_for = [&](std::size_t piece_bytes, std::size_t multiple) {
      return needed(data.size(), piece_bytes * multiple) * multiple;
    };
    const auto count =
        std::min(count_for(turn_bytes, tree.period()), count_for(least_bytes, tree.width()));
    const auto edge = [&, lines = needed(data.size(), pipe_alignment)](std::size_t piece) {
      return std::min(lines * piece / count * pipe_alignment, data.size());
    };
    for (std::size_t piece = 0; piece < count; ++piece) {
      add(data.subspan(edge(piece), edge(piece + 1) - edge(piece)), tree.role_for(piece));
    }
  }
};

}  // namespace stint::detail
