#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>

#include <stint/comm/detail/host/rank_tree.hpp>
#include <stint/comm/detail/host/schedule.hpp>

namespace stint::detail {

/// The two schedules of an all-reduce over a `rank_tree`: partial sums go `up` to each piece's
/// owner, and results come `down` by the same links. All ranks list the pieces in one order, so no
/// pipe holds back what another pipe waits for.
struct tree_passes {
  schedule up;
  schedule down;

  void add(std::span<std::byte> piece, const rank_tree::role& role) {
    std::optional<std::size_t> sum;
    for (const int child : role.children) {
      up.receives.push_back({child, piece, piece.data(), sum});
      sum = up.receives.size() - 1;
    }
    std::optional<std::size_t> result;
    if (role.parent) {
      up.sends.push_back({*role.parent, piece, sum});
      down.receives.push_back({*role.parent, piece});
      result = down.receives.size() - 1;
    }
    for (const int child : role.children) down.sends.push_back({child, piece, result});
  }

  /// A reduce-scatter and an all-gather in each group. Small data is cut less finely, which evens
  /// the load on the outer links first.
  void add_in_pieces(std::span<std::byte> data, const rank_tree& tree) {
    constexpr std::size_t least_bytes = std::size_t{8} << 10U;
    const auto needed = [](std::size_t total, std::size_t each) { return (total - 1) / each + 1; };
    const auto count_for = [&](std::size_t piece_bytes, std::size_t multiple) {
      return needed(data.size(), piece_bytes * multiple) * multiple;
    };
    const auto count = std::min(count_for(max_transfer_bytes, tree.period()),
                                count_for(least_bytes, tree.width()));
    const auto edge = [&, lines = needed(data.size(), pipe_alignment)](std::size_t piece) {
      return std::min(lines * piece / count * pipe_alignment, data.size());
    };
    for (std::size_t piece = 0; piece < count; ++piece) {
      add(data.subspan(edge(piece), edge(piece + 1) - edge(piece)), tree.role_for(piece));
    }
  }
};

}  // namespace stint::detail
