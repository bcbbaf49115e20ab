#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/packing.hpp>
#include <stint/core/mesh.hpp>
#include <stint/elastic/detail/membership/voting/vote_set.hpp>

namespace stint {
namespace detail {
enum class round_kind : std::uint8_t;
}

/// A value, and the ranks that gave it in rising order.
template <class T>
struct ranks_with {
  T value;
  std::vector<int> ranks;
};

/// Lets a generation's ranks agree on small values, over the control tree and not a communicator.
///
/// Every call is collective, blocks, and is for the training thread. It returns on all survivors of
/// a fault or throws `regroup` on all, except for `scatter`. `tag` says what is being agreed on:
/// ranks that give different tags have lost step with each other, and all throw `config_error`.
///
/// A value is a number, an enumerator, a string, or a pair, optional, vector or map of values. If
/// the values of one call come to more than 256 MiB, all ranks throw `config_error`.
class control_group {
 public:
  control_group(position place, int coordinator) : place_{place}, coordinator_{coordinator} {}
  control_group(const control_group&) = delete;
  control_group& operator=(const control_group&) = delete;
  virtual ~control_group() = default;

  int rank() const { return place_.index; }
  int size() const { return place_.count; }
  bool is_coordinator() const { return rank() == coordinator_; }

  void barrier(const std::string& tag) { round(tag, {}); }
  bool any(const std::string& tag, bool mine) { return sum(tag, mine ? 1 : 0) > 0; }
  bool all(const std::string& tag, bool mine) { return !any(tag, !mine); }

  std::int64_t sum(const std::string& tag, std::int64_t mine) {
    const auto votes = round(tag, {.checksum = static_cast<std::uint64_t>(mine)});
    return static_cast<std::int64_t>(votes.checksum);
  }

  /// It would be truncated. Use `gather`, and add in rank order.
  std::int64_t sum(const std::string& tag, std::floating_point auto mine) = delete;

  template <class T>
  T max(const std::string& tag, const T& mine) {
    return std::ranges::max(distinct(tag, mine));
  }

  /// The coordinator's value.
  template <class T>
  T broadcast(const std::string& tag, const T& mine) {
    const auto votes = round(tag, is_coordinator() ? vote_for(mine) : detail::vote_set{});
    return detail::unpack<T>(votes.answers.begin()->first);
  }

  /// Every rank's value, in rank order.
  template <class T>
  std::vector<T> gather(const std::string& tag, const T& mine) {
    std::vector<T> values(static_cast<std::size_t>(size()));
    for (const auto& each : by_value(tag, mine)) {
      for (const int holder : each.ranks) values.at(static_cast<std::size_t>(holder)) = each.value;
    }
    return values;
  }

  /// Every rank's value in rank order on the coordinator, and nothing on the others. A rank passes
  /// on only the values of those below it in the control tree.
  template <class T>
  std::vector<T> collect(const std::string& tag, const T& mine) {
    detail::vote_set vote;
    vote.parts[coordinator_][rank()] = detail::pack(mine);
    auto received = std::move(round(tag, std::move(vote)).parts[rank()]);
    std::vector<T> values;
    values.reserve(received.size());
    for (const auto& [sender, value] : received) values.push_back(detail::unpack<T>(value));
    return values;
  }

  /// This rank's element of the coordinator's `by_rank`. The other ranks pass an empty vector, and
  /// are sent only the values of those below them in the control tree. After a fault, a rank whose
  /// value was still on its way throws `regroup`, although others may have returned.
  template <class T>
  T scatter(const std::string& tag, const std::vector<T>& by_rank) {
    detail::vote_set vote;
    if (is_coordinator()) {
      vote.checksum = by_rank.size();
      for (int to = 0; const T& each : by_rank) vote.parts[to++][rank()] = detail::pack(each);
    }
    const auto votes = round(tag, std::move(vote));
    if (std::cmp_not_equal(votes.checksum, size())) {
      throw config_error{"the coordinator scatters " + std::to_string(votes.checksum) +
                         " values as '" + tag + "'; give one for each of the " +
                         std::to_string(size()) + " ranks"};
    }
    if (votes.parts.empty()) throw regroup{"a fault has kept '" + tag + "' from this rank"};
    return detail::unpack<T>(votes.parts.at(rank()).at(coordinator_));
  }

  /// Each value once. Its cost grows with the number of values, and not with the ranks.
  template <class T>
  std::vector<T> distinct(const std::string& tag, const T& mine) {
    const auto votes = round(tag, vote_for(mine));
    std::vector<T> values;
    values.reserve(votes.answers.size());
    for (const auto& each : votes.answers) values.push_back(detail::unpack<T>(each.first));
    return values;
  }

  /// Each value once and with its ranks, in the order of their lowest.
  template <class T>
  std::vector<ranks_with<T>> by_value(const std::string& tag, const T& mine) {
    const auto votes = round(tag, vote_for(mine));
    std::map<int, const std::string*> by_lowest;
    for (const auto& [answer, edges] : votes.answers) by_lowest[edges.front()] = &answer;
    std::vector<ranks_with<T>> values;
    values.reserve(by_lowest.size());
    for (const auto& [lowest, answer] : by_lowest) {
      values.push_back({detail::unpack<T>(*answer), votes.ranks_saying(*answer)});
    }
    return values;
  }

  /// What the calls above are made of, for the library's own use.
  detail::vote_set round(const std::string& tag, detail::vote_set mine,
                         detail::round_kind kind = {}) {
    mine.tags[tag] = rank();
    auto votes = exchange(std::move(mine), kind);
    if (votes.dropped_bytes > 0) {
      throw config_error{"the ranks' values for '" + tag + "' come to at least " +
                         std::to_string(votes.dropped_bytes >> 20U) + " MiB, and the limit is " +
                         std::to_string(detail::vote_set::max_bytes >> 20U) +
                         " MiB; send large data through a communicator"};
    }
    if (votes.tags.size() == 1) return votes;
    const auto describe = [](const auto& each) {
      return "rank " + std::to_string(each.second) + " agrees on '" + each.first + "'";
    };
    throw config_error{describe(*votes.tags.begin()) + " where " + describe(*votes.tags.rbegin()) +
                       "; all ranks must make the same collective calls"};
  }

 protected:
  /// Merges all ranks' votes, and gives each rank the result, `cut_to` that rank.
  virtual detail::vote_set exchange(detail::vote_set mine, detail::round_kind kind) = 0;

 private:
  template <class T>
  detail::vote_set vote_for(const T& value) const {
    return detail::vote_set::of(rank(), detail::pack(value));
  }

  position place_;
  int coordinator_;
};

}  // namespace stint
