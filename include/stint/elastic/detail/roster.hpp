#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <stint/core/detail/system.hpp>
#include <stint/core/event.hpp>
#include <stint/net/detail/contact.hpp>

namespace stint::detail {

struct process {
  contact control{};
  int state_port = 0;
  std::string host{};
  std::string launch{};  ///< Shared by the processes of one launcher and their replacements.
  process_mark mark{};
  double started = 0;  ///< Unix time.

  process_id id() const { return control.id; }
};

struct seat {
  process who{};
  /// The first generation of its unbroken membership. What it learned earlier may belong to a
  /// history that the others have abandoned.
  std::int64_t since = 0;
};

/// One agreed membership.
struct roster {
  std::int64_t generation = 0;
  std::vector<seat> members{};  ///< In rank order.
  int coordinator = 0;          ///< A rank.
  std::vector<process> spares{};

  int size() const { return static_cast<int>(members.size()); }
  const seat& at(int rank) const { return members.at(static_cast<std::size_t>(rank)); }
  member describe(int rank) const { return {rank, at(rank).who.host, at(rank).who.mark.pid}; }

  std::optional<int> rank_of(process_id id) const {
    const auto found = std::ranges::find(members, id, [](const seat& s) { return s.who.id(); });
    if (found == members.end()) return std::nullopt;
    return static_cast<int>(found - members.begin());
  }
};

/// A member's place in the control tree, which is a heap rooted at the coordinator.
class tree_place {
 public:
  tree_place(const roster& all, int rank, int fan_out)
      : size_{all.size()},
        root_{all.coordinator},
        index_{(rank - root_ + size_) % size_},
        fan_out_{fan_out} {}

  /// Zero for the coordinator, then rising level by level.
  int index() const { return index_; }
  bool is_leaf() const { return index_ * fan_out_ + 1 >= size_; }

  std::optional<int> parent() const {
    return index_ == 0 ? std::nullopt : std::optional{rank_at((index_ - 1) / fan_out_)};
  }

  std::vector<int> children() const {
    std::vector<int> ranks;
    const int first = index_ * fan_out_ + 1;
    for (int i = first; i < std::min(size_, first + fan_out_); ++i) ranks.push_back(rank_at(i));
    return ranks;
  }

  std::vector<int> neighbours() const {
    auto ranks = children();
    if (const auto above = parent()) ranks.push_back(*above);
    return ranks;
  }

 private:
  int rank_at(int index) const { return (index + root_) % size_; }

  int size_;
  int root_;
  int index_;
  int fan_out_;
};

}  // namespace stint::detail
