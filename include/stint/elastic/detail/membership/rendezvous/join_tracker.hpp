#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/job_shape.hpp>
#include <stint/elastic/detail/membership/messages.hpp>
#include <stint/elastic/detail/membership/poll_schedule.hpp>
#include <stint/elastic/detail/membership/rendezvous/election_policy.hpp>

namespace stint::detail {

/// A candidate's record of which previous members and which outsiders have joined, and its rules
/// for how long to wait for the rest. An outsider is a spare or a newcomer.
class join_tracker {
 public:
  join_tracker(job_shape shape, std::int64_t generation, member_list previous, instant now)
      : shape_{std::move(shape)},
        generation_{generation},
        previous_{std::move(previous)},
        began_{now},
        last_reply_{now} {
    for (const auto& each : previous_.members) {
      ++count(entries_[each.who.id()] = {each.who, each.since});
    }
    for (const auto& each : previous_.spares) expect(each);
  }

  const member_list& previous() const { return previous_; }
  int survivors() const { return members(peer_state::joined); }
  int present() const { return survivors() + outsiders(peer_state::joined); }

  /// Adds an outsider, whose status can then be updated.
  void expect(const process& who) {
    const auto [at, is_new] = entries_.emplace(who.id(), entry{who});
    if (is_new) ++count(at->second);
  }

  bool awaits(process_id id) const { return entries_.at(id).state == peer_state::unknown; }

  /// Starts the short wait of a majority again.
  void extend_wait(instant now) { last_reply_ = now; }

  void update(const member_status& status, instant now) {
    const auto found = entries_.find(status.id);
    if (found == entries_.end()) return;
    auto& known = found->second;
    if (known.since > 0 && status.state != peer_state::silent) extend_wait(now);
    --count(known);
    known.state = status.state;
    ++count(known);
    if (status.state == peer_state::joined || status.state == peer_state::hung)
      known.reported = status;
    if (status.state != peer_state::joined) return;
    known.arrival = ++arrivals_;
    last_arrival_ = now;
  }

  /// Whether no process is left that is worth waiting for.
  bool is_complete(instant now) const {
    if (now - began_ >= shape_.minority_wait()) return true;
    if (members(peer_state::hung) > 0) return false;
    const bool is_short_wait_over = now - last_reply_ >= shape_.majority_wait();
    // Where groups are confined, the spares that answer first may be in the wrong domains.
    const bool needs_more = present() < shape_.ranks || previous_.confined > 1;
    if (outsiders(peer_state::unknown) > 0 && needs_more && !is_short_wait_over) return false;
    if (members(peer_state::unknown) + members(peer_state::silent) == 0) return true;
    // Half or fewer may be the side that is cut off.
    if (2 * survivors() <= previous_.size() - members(peer_state::dead)) return false;
    return members(peer_state::unknown) == 0 || is_short_wait_over;
  }

  /// The ranks of the previous generation that have not joined, and why.
  std::map<int, peer_state> missing_ranks() const {
    std::map<int, peer_state> ranks;
    for (int rank = 0; rank < previous_.size(); ++rank) {
      const auto& known = entries_.at(previous_.at(rank).who.id());
      if (known.state == peer_state::joined) continue;
      ranks[rank] = known.state == peer_state::dead ? peer_state::dead : peer_state::silent;
      if (known.reported.state == peer_state::hung) ranks[rank] = peer_state::hung;
    }
    return ranks;
  }

  /// The processes that have joined, in the order of their arrival.
  std::vector<process> joined() const {
    std::map<std::size_t, const process*> by_arrival;
    for (const auto& [id, known] : entries_) {
      if (known.state == peer_state::joined) by_arrival[known.arrival] = &known.who;
    }
    std::vector<process> all;
    all.reserve(by_arrival.size());
    for (const auto& [arrival, who] : by_arrival) all.push_back(*who);
    return all;
  }

  /// Of the processes that have joined, and ask for anything.
  std::map<process_id, rank_request> requests() const {
    std::map<process_id, rank_request> all;
    for (const auto& [id, known] : entries_) {
      if (known.state == peer_state::joined && !known.reported.request.empty())
        all[id] = known.reported.request;
    }
    return all;
  }

  /// The hosts of processes that have both joined, although one had lost the other to silence.
  std::set<std::pair<std::string, std::string>> silent_links() const {
    std::set<std::pair<std::string, std::string>> links;
    for (const auto& [id, known] : entries_) {
      const auto other = entries_.find(known.reported.silent_neighbour);
      if (other == entries_.end() || other->second.who.host == known.who.host) continue;
      if (known.state == peer_state::joined && other->second.state == peer_state::joined)
        links.emplace(known.who.host, other->second.who.host);
    }
    return links;
  }

  /// The smallest world to accept now. Without survivors, that is all ranks until the join timeout.
  int fewest_ranks(instant now) const {
    return survivors() > 0 ? shape_.min_ranks : fewest_at_cold_start(now);
  }

  int fewest_at_cold_start(instant now) const {
    return has_timed_out(now) ? shape_.min_ranks : shape_.ranks;
  }

  /// A cold start chooses its ranks among all processes, and not just the first to come.
  bool awaits_spares(instant now) const {
    return survivors() == 0 && present() < shape_.ranks + shape_.spares && !is_quiet(now) &&
           !has_timed_out(now);
  }

  /// Whether all processes have come, and there is no reason to expect more: any that was
  /// waiting has read the records since.
  bool have_all_arrived(instant now) const {
    return present() >= shape_.ranks + shape_.spares &&
           now - last_arrival_ >= shape_.spare_wait() + join_backoff::longest_delay(shape_);
  }

  /// The status of a survivor that saw the newest verdict, or null. A verdict counts only if that
  /// process has been a member since.
  const member_status* witness() const {
    const member_status* newest = nullptr;
    for (const auto& [id, known] : entries_) {
      const auto& seen = known.reported.last_verdict;
      if (!seen || !known.is_trusted_for(seen->generation)) continue;
      if (newest == nullptr || round_id::of(*seen) > round_id::of(*newest->last_verdict))
        newest = &known.reported;
    }
    return newest;
  }

  /// The processes that have joined, and wait for the outcome of that round.
  std::set<process_id> awaiting(round_id round) const {
    std::set<process_id> ids;
    for (const auto& [id, known] : entries_) {
      if (known.state == peer_state::joined && known.reported.open_vote == round) ids.insert(id);
    }
    return ids;
  }

  const endpoint& address_of(process_id id) const { return entries_.at(id).who.control; }

  /// Names the newest step that a survivor has applied, and the survivors that hold it.
  save_request make_save_request() const {
    save_request request{generation_};
    step_mark newest;
    for (const auto& [id, known] : entries_) {
      const auto& step = known.reported.last_step;
      if (!known.is_trusted_for(step.generation) || round_id::of(step) < round_id::of(newest))
        continue;
      if (round_id::of(step) > round_id::of(newest)) request = {generation_, step.generation};
      newest = step;
      request.holders.push_back(step.rank);
      request.holder_ids.push_back(id);
    }
    return request;
  }

 private:
  struct entry {
    process who{};
    std::int64_t since = 0;  ///< 0 for an outsider.
    peer_state state = peer_state::unknown;
    std::size_t arrival = 0;
    member_status reported{};

    /// Whether what this process remembers of `generation` belongs to the job's present history.
    bool is_trusted_for(std::int64_t generation) const {
      return state == peer_state::joined && since > 0 && generation >= since;
    }
  };

  /// A process that has been waiting reads the claim only at its next turn.
  bool has_timed_out(instant now) const {
    return now - began_ > shape_.join_timeout + poll_schedule::period_of(shape_);
  }

  bool is_quiet(instant now) const { return now - last_arrival_ >= shape_.spare_wait(); }

  int outsiders(peer_state state) const { return counts_[0].at(std::size_t(state)); }
  int members(peer_state state) const { return counts_[1].at(std::size_t(state)); }
  int& count(const entry& of) { return counts_[of.since > 0 ? 1 : 0].at(std::size_t(of.state)); }

  job_shape shape_;
  std::int64_t generation_;
  member_list previous_;
  instant began_;
  instant last_reply_;
  instant last_arrival_;
  std::map<process_id, entry> entries_;
  /// How many processes are in each state: first the outsiders, then the previous members.
  std::array<std::array<int, std::size_t(peer_state::unknown) + 1>, 2> counts_{};
  std::size_t arrivals_ = 0;
};

}  // namespace stint::detail
