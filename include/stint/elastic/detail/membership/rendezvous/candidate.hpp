#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/control_tree.hpp>
#include <stint/elastic/detail/membership/protocol_io.hpp>
#include <stint/elastic/detail/membership/rendezvous/announcements.hpp>
#include <stint/elastic/detail/membership/rendezvous/bootstrap_relays.hpp>
#include <stint/elastic/detail/membership/rendezvous/join_tracker.hpp>
#include <stint/elastic/detail/membership/rendezvous/rank_assignment.hpp>

namespace stint::detail {

/// The winner of a claim, from its summons until it has a roster to seal.
class candidate {
 public:
  /// `why` ended the previous generation, as far as this process knows.
  candidate(protocol_io& io, const job_shape& shape, std::int64_t generation, member_list previous,
            fault why, instant now)
      : io_{&io},
        shape_{&shape},
        roll_{shape, generation, std::move(previous), now},
        call_{generation, {}, true, why.kind == fault_kind::stalled},
        bootstrap_relays_{shape},
        why_{std::move(why)},
        began_{now} {}

  const join_tracker& roll() const { return roll_; }

  /// Why a complete roll call has given no roster.
  std::string obstacle() const {
    if (!obstacle_.empty()) return obstacle_;
    return fmt::format("only {} of {} ranks are here", roll_.present(), shape_->ranks);
  }

  beat_record sign_of_life() const { return {call_.generation, self_, bootstrap_relays_.all()}; }

  /// The inner members of the previous tree pass the summons on to their leaves.
  void summon(const process& self, const member_status& own, std::map<process_id, process> spares) {
    self_ = self;
    call_.reply_to = self.control;
    roll_.expect(self);
    roll_.note(own, began_);
    const auto suspect = why_.kind == fault_kind::silent ? why_.culprit : 0;
    roll_.note({suspect, presence::silent}, began_);

    const auto& last = roll_.previous();
    const control_tree tree{last.size(), shape_->fan_out};
    std::vector<process_id> at_node(last.members.size());
    for (const auto& each : last.members) at_node.at(std::size_t(each.node)) = each.who.id();
    const auto usher_of = [&](int node) -> process_id {
      if (node == 0 || !tree.is_leaf(node) || tree.parent_of(node) == 0) return 0;
      const auto parent = at_node[std::size_t(tree.parent_of(node))];
      return parent != self.id() && parent != why_.culprit ? parent : 0;
    };
    std::vector<endpoint> direct;
    for (const auto& each : last.members) {
      if (each.who.id() == self.id()) continue;
      const auto join_relay = usher_of(each.node);
      (join_relay != 0 ? wards_[join_relay] : direct).push_back(each.who.control);
    }
    for (const auto& each : last.spares) spares[each.id()] = each;
    for (const auto& [id, spare] : spares) {
      if (id == self.id() || last.has_member(id)) continue;
      roll_.expect(spare);
      direct.push_back(spare.control);
    }
    for (const auto& each : direct) send_summons(each);
  }

  /// Where to reach the sender, if it is anybody that this roll call knows.
  std::optional<endpoint> hear(process_id from, const hello& greeting, instant now) {
    for (const auto& each : greeting.newcomers) {
      roll_.expect(each);
      if (bootstrap_relays_.note(each.control, from)) io_->beat(sign_of_life());
    }
    for (const auto& each : greeting.attendees) {
      // An usher's news can be older than what its former ward has said itself.
      if (each.id == from) first_hand_.insert(from);
      if (each.id == from || !first_hand_.contains(each.id)) roll_.note(each, now);
    }
    if (const auto* sender = unasked_sender(from, greeting)) return sender->control;
    const auto summoned = summoned_.find(from);
    return summoned != summoned_.end() ? std::optional{summoned->second} : std::nullopt;
  }

  void lose(process_id peer, presence how, instant now) {
    first_hand_.erase(peer);
    roll_.note({peer, how}, now);
    summon_wards_of(peer, now);
  }

  /// The new roster, once the roll call is complete and enough are present. Throws `config_error`
  /// if enough have come to start a job, but its mesh does not fit where they are.
  std::optional<member_list> decide(instant now) {
    if (now - began_ >= shape_->usher_wait() && !std::exchange(ushers_checked_, true)) {
      for (const auto& [id, where] : std::map{summoned_}) {
        if (roll_.awaits(id)) summon_wards_of(id, now);
      }
    }
    if (!roll_.is_complete(now)) return std::nullopt;
    if (!completed_) {
      completed_ = now;
      if (auto news = fault_event(roll_, why_, *shape_)) io_->report(std::move(*news));
    }
    if (auto next = seat_everybody(now)) return next;
    const auto grace = roll_.survivors() > 0 ? salvage_after : shape_->join_timeout;
    if (now - *completed_ >= grace) order_salvage();
    return std::nullopt;
  }

 private:
  /// A replacement that comes at once should not have to wait for a save.
  static constexpr seconds salvage_after{1};

  std::optional<member_list> seat_everybody(instant now) {
    const int fewest = roll_.fewest_ranks(now);
    obstacle_.clear();
    if (shape_->usable(std::size_t(roll_.present())) < fewest || roll_.awaits_spares(now)) {
      return std::nullopt;
    }
    const auto& previous = roll_.previous();
    const rank_assignment plan{*shape_, previous, roll_.attendance()};
    // A run that has trained is worth waiting for, and goes on with what there is.
    if (plan.size() < shape_->ranks && previous.size() == 0 && roll_.is_full_house(now)) {
      throw config_error{plan.shortfall()};
    }
    if (plan.size() < fewest) {
      obstacle_ = plan.shortfall() + " once all of the job's processes are started with it";
      return std::nullopt;
    }
    auto next = plan.assign(call_.generation);
    // Survivors without partners in their domains get no rank, which makes this a cold start.
    const auto is_new = [&](const member_entry& each) { return each.since == next.generation; };
    if (next.size() < roll_.fewest_at_cold_start(now) &&
        std::ranges::all_of(next.members, is_new)) {
      obstacle_ = fmt::format(
          "no survivor has partners in its NVLink domain; waiting for more "
          "processes up to the join timeout, before going on with {} ranks",
          next.size());
      return std::nullopt;
    }
    plant_tree(next, roll_.survivors() > 0 ? nodes_of(previous) : bootstrap_relays_.nodes());
    return next;
  }

  void send_summons(const endpoint& to) {
    auto call = call_;
    if (const auto found = wards_.find(to.id); found != wards_.end()) call.wards = found->second;
    summoned_[to.id] = to;
    io_->send(to, call);
  }

  /// Whatever an usher has said of them, they now need somebody else to follow.
  void summon_wards_of(process_id lost, instant now) {
    auto orphans = wards_.extract(lost);
    if (!orphans) return;
    for (const auto& each : orphans.mapped()) send_summons(each);
    roll_.prolong(now);
  }

  void order_salvage() {
    if (std::exchange(salvage_ordered_, true)) return;
    const auto order = roll_.salvage_order();
    for (const auto& each : roll_.attendance()) {
      each.id() == call_.reply_to.id ? io_->must_save(order) : io_->send(each.control, order);
    }
  }

  protocol_io* io_;
  const job_shape* shape_;
  join_tracker roll_;
  rejoin_request call_;
  bootstrap_relays bootstrap_relays_;
  process self_;
  fault why_;
  instant began_;
  std::map<process_id, std::vector<endpoint>> wards_;  ///< By their usher.
  std::map<process_id, endpoint> summoned_;
  std::set<process_id> first_hand_;
  std::optional<instant> completed_;
  std::string obstacle_;
  bool ushers_checked_ = false;
  bool salvage_ordered_ = false;
};

}  // namespace stint::detail
