#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/job_shape.hpp>
#include <stint/elastic/detail/membership/messages.hpp>

namespace stint::detail {

/// A claimant's account of who of the previous generation is still there, and who else is.
class join_tracker {
 public:
  join_tracker(job_shape shape, std::int64_t generation, member_list previous, instant now)
      : shape_{std::move(shape)},
        generation_{generation},
        previous_{std::move(previous)},
        began_{now},
        last_news_{now} {
    for (const auto& each : previous_.members) {
      ++count(entries_[each.who.id()] = {each.who, each.since});
    }
    for (const auto& each : previous_.spares) expect(each);
  }

  const member_list& previous() const { return previous_; }
  int survivors() const { return counts_[1][here]; }
  int present() const { return survivors() + counts_[0][here]; }

  /// Of a process that is no member.
  void expect(const process& who) {
    if (const auto [at, is_new] = entries_.emplace(who.id(), entry{who}); is_new)
      ++count(at->second);
  }

  bool awaits(process_id id) const { return entries_.at(id).status == unheard; }

  /// The clock of a majority's wait starts again.
  void prolong(instant now) { last_news_ = now; }

  void note(const member_status& news, instant now) {
    const auto found = entries_.find(news.id);
    if (found == entries_.end()) return;
    auto& known = found->second;
    if (known.since > 0 && news.state != presence::silent) prolong(now);
    --count(known);
    known.status = static_cast<std::size_t>(news.state);
    ++count(known);
    if (news.state == presence::here || news.state == presence::stuck) known.said = news;
    if (news.state != presence::here) return;
    known.arrival = ++arrivals_;
    last_arrival_ = now;
  }

  /// Whether there is nobody left who is worth waiting for.
  bool is_complete(instant now) const {
    const auto& members = counts_[1];
    if (now - began_ >= shape_.minority_wait()) return true;
    if (members[stuck] > 0) return false;
    const bool is_short_wait_over = now - last_news_ >= shape_.majority_wait();
    // Where groups are confined, the spares that answer first may be in the wrong domains.
    const bool needs_more = present() < shape_.ranks || previous_.confined > 1;
    if (counts_[0][unheard] > 0 && needs_more && !is_short_wait_over) return false;
    if (members[unheard] + members[silent] == 0) return true;
    // Half or fewer may be the side that is cut off.
    if (2 * survivors() <= previous_.size() - members[dead]) return false;
    return members[unheard] == 0 || is_short_wait_over;
  }

  /// The ranks of the previous generation that are not here, and why.
  std::map<int, presence> absentees() const {
    std::map<int, presence> ranks;
    for (int rank = 0; rank < previous_.size(); ++rank) {
      const auto& known = entries_.at(previous_.at(rank).who.id());
      if (known.status == here) continue;
      ranks[rank] = known.status == dead ? presence::dead : presence::silent;
      if (known.said.state == presence::stuck) ranks[rank] = presence::stuck;
    }
    return ranks;
  }

  /// In the order of their arrival.
  std::vector<process> attendance() const {
    std::map<std::size_t, const process*> by_arrival;
    for (const auto& [id, known] : entries_) {
      if (known.status == here) by_arrival[known.arrival] = &known.who;
    }
    std::vector<process> all;
    all.reserve(by_arrival.size());
    for (const auto& [arrival, who] : by_arrival) all.push_back(*who);
    return all;
  }

  int fewest_ranks(instant now) const {
    return survivors() > 0 ? shape_.min_ranks : fewest_at_cold_start(now);
  }

  int fewest_at_cold_start(instant now) const {
    return is_join_over(now) ? shape_.min_ranks : shape_.ranks;
  }

  /// A cold start chooses its ranks among all processes, and not just the first to come.
  bool awaits_spares(instant now) const {
    return survivors() == 0 && present() < shape_.ranks + shape_.spares && !is_quiet(now) &&
           !is_join_over(now);
  }

  /// Whether all processes have come, and there is no reason to expect more.
  bool is_full_house(instant now) const {
    return present() >= shape_.ranks + shape_.spares && is_quiet(now);
  }

  /// A verdict counts only from a process that has been a member ever since it saw it.
  std::optional<verdict> settlement() const {
    const verdict* newest = nullptr;
    for (const auto& [id, known] : entries_) {
      const auto& seen = known.said.last_seen;
      if (!seen || !known.vouches_for(seen->generation)) continue;
      if (newest == nullptr || order_of(*seen) > order_of(*newest)) newest = &*seen;
    }
    return newest != nullptr ? std::optional{*newest} : std::nullopt;
  }

  save_request salvage_order() const {
    save_request order{generation_};
    step_mark newest;
    for (const auto& [id, known] : entries_) {
      const auto& step = known.said.last_step;
      if (!known.vouches_for(step.generation) || order_of(step) < order_of(newest)) continue;
      if (order_of(step) > order_of(newest)) order = {generation_, step.generation};
      newest = step;
      order.holders.push_back(step.rank);
      order.holder_ids.push_back(id);
    }
    return order;
  }

 private:
  // A status is a `presence`, or this last one.
  static constexpr auto here = static_cast<std::size_t>(presence::here);
  static constexpr auto stuck = static_cast<std::size_t>(presence::stuck);
  static constexpr auto silent = static_cast<std::size_t>(presence::silent);
  static constexpr auto dead = static_cast<std::size_t>(presence::dead);
  static constexpr auto unheard = dead + 1;

  struct entry {
    process who{};
    std::int64_t since = 0;  ///< 0 if it is no member.
    std::size_t status = unheard;
    std::size_t arrival = 0;
    member_status said{};

    bool vouches_for(std::int64_t generation) const {
      return status == here && since > 0 && generation >= since;
    }
  };

  static std::pair<std::int64_t, std::int64_t> order_of(const auto& vote) {
    return {vote.generation, vote.round};
  }

  bool is_join_over(instant now) const { return now - began_ > shape_.join_timeout; }
  bool is_quiet(instant now) const { return now - last_arrival_ >= shape_.spare_wait(); }

  int& count(const entry& known) { return counts_[known.since > 0 ? 1 : 0].at(known.status); }

  job_shape shape_;
  std::int64_t generation_;
  member_list previous_;
  instant began_;
  instant last_news_;
  instant last_arrival_;
  std::map<process_id, entry> entries_;
  std::array<std::array<int, unheard + 1>, 2> counts_{};  ///< Of outsiders, then of members.
  std::size_t arrivals_ = 0;
};

}  // namespace stint::detail
