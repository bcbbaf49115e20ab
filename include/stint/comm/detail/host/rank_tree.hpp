#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/detail/host/schedule.hpp>
#include <stint/core/mesh.hpp>

// The host backend's hierarchical all-reduce: the tree of ranks, and the schedules that follow it.
namespace stint::detail {

/// Where a rank runs. A host is in the domain that its lowest rank names.
struct rank_location {
  std::string host;
  /// Empty if unknown. Such hosts do not make one domain.
  std::string domain{};
};

/// The hierarchy for the host backend's all-reduce, as seen from one rank: ranks are grouped by
/// host, and hosts by domain.
///
/// Data is reduced in numbered pieces. In each group one rank, the piece's owner there, collects
/// the sums of the group's parts, so a piece leaves a group once and comes back once. Ownership
/// rotates among the parts, which spreads the load over their links whatever their sizes.
class rank_tree {
 public:
  /// The most parts in a group. Larger groups are divided, which bounds a rank's connections.
  static constexpr std::size_t most_parts = 8;

  /// A rank adds its children's sums of a piece to its own, in this order, and sends to its parent.
  struct role {
    std::vector<int> children{};
    std::optional<int> parent{};
  };

  rank_tree(int rank, const std::vector<rank_location>& ranks) : rank_{rank} {
    grouping by_host;
    for (int each = 0; const auto& at : ranks) by_host.add(at.host, {.first = each++});
    grouping by_domain;
    for (auto& host : by_host.groups) {
      const auto& domain = ranks[static_cast<std::size_t>(host.front().first)].domain;
      by_domain.add(domain, join(std::move(host)));
    }
    std::vector<group> domains;
    domains.reserve(by_domain.groups.size());
    for (auto& domain : by_domain.groups) domains.push_back(join(std::move(domain)));

    spans_hosts_ = by_host.groups.size() > 1;
    has_tiers_ = spans_hosts_ && (by_host.groups.size() < ranks.size() ||
                                  (domains.size() > 1 && domains.size() < ranks.size()));
    root_ = join(std::move(domains));
    append_to_ring(root_);
  }

  int rank() const { return rank_; }
  bool spans_hosts() const { return spans_hosts_; }
  /// Whether some ranks are nearer to each other than to the rest.
  bool has_tiers() const { return has_tiers_; }

  /// The ranks with each group's together, so that a ring enters a host or a domain once.
  const std::vector<int>& ring() const { return ring_; }

  /// How many parts the outermost group has.
  std::size_t width() const { return root_.parts.size(); }
  /// After this many pieces, all parts of every group have had as many turns.
  std::size_t period() const { return root_.period; }

  role role_for(std::size_t piece) const { return role_in(root_, piece); }

  /// The role in bringing a sum only as far as the `leaders`.
  role role_below_leaders() const { return role_in(root_.parts[root_.own_part], 0); }

  /// One rank from each outermost part.
  std::vector<int> leaders() const {
    std::vector<int> ranks;
    ranks.reserve(width());
    for (const auto& part : root_.parts) ranks.push_back(part.first);
    return ranks;
  }

 private:
  /// No message has more pieces that are worth balancing.
  static constexpr std::size_t longest_period = std::size_t{1} << 16U;

  /// A group without parts is a single rank.
  struct group {
    int first = 0;  ///< Its lowest rank.
    std::vector<group> parts{};
    std::size_t period = 1;
    std::size_t own_part = 0;  ///< If this rank is in the group.

    int owner(std::size_t turn) const {
      return parts.empty() ? first : parts[turn % parts.size()].owner(turn / parts.size());
    }
  };

  /// Sorts parts by name, in the order in which the names first come. Unnamed parts stay alone.
  struct grouping {
    std::map<std::string, std::size_t> places;
    std::vector<std::vector<group>> groups;

    void add(const std::string& name, group part) {
      const auto place =
          name.empty() ? groups.size() : places.emplace(name, groups.size()).first->second;
      if (place == groups.size()) groups.emplace_back();
      groups[place].push_back(std::move(part));
    }
  };

  static group join(std::vector<group> parts) {
    if (parts.size() == 1) return std::move(parts.front());
    if (parts.size() > most_parts) return join(subgroups_of(std::move(parts)));
    std::size_t period = 1;
    for (const auto& part : parts) period = std::min(std::lcm(period, part.period), longest_period);
    period *= parts.size();
    const int first = parts.front().first;
    return {first, std::move(parts), period};
  }

  static std::vector<group> subgroups_of(std::vector<group> parts) {
    std::vector<group> subgroups;
    const auto count = static_cast<int>(std::min(most_parts, (parts.size() - 1) / most_parts + 1));
    for (int index = 0; index < count; ++index) {
      const auto [begin, end] = position{index, count}.share_of(std::ssize(parts));
      subgroups.push_back(join({parts.begin() + begin, parts.begin() + end}));
    }
    return subgroups;
  }

  /// Puts a group's ranks on the ring, and says whether this rank is among them.
  bool append_to_ring(group& whole) {
    if (whole.parts.empty()) return ring_.emplace_back(whole.first) == rank_;
    bool is_here = false;
    for (std::size_t i = 0; i < whole.parts.size(); ++i) {
      if (!append_to_ring(whole.parts[i])) continue;
      is_here = true;
      whole.own_part = i;
    }
    return is_here;
  }

  static role role_in(const group& whole, std::size_t turn) {
    const auto count = whole.parts.size();
    if (count == 0) return {};
    auto mine = role_in(whole.parts[whole.own_part], turn / count);
    if (mine.parent) return mine;
    if (turn % count != whole.own_part) {
      mine.parent = whole.owner(turn);
      return mine;
    }
    for (std::size_t i = 0; i < count; ++i) {
      if (i != whole.own_part) mine.children.push_back(whole.parts[i].owner(turn / count));
    }
    return mine;
  }

  int rank_;
  bool spans_hosts_ = false;
  bool has_tiers_ = false;
  group root_;
  std::vector<int> ring_;
};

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
