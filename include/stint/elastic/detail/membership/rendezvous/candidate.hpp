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

#include <stint/elastic/detail/membership/local_view.hpp>
#include <stint/elastic/detail/membership/protocol_io.hpp>
#include <stint/elastic/detail/membership/rendezvous/announcements.hpp>
#include <stint/elastic/detail/membership/rendezvous/join_tracker.hpp>
#include <stint/elastic/detail/membership/rendezvous/rank_assignment.hpp>
#include <stint/elastic/detail/membership/rendezvous/relays.hpp>
#include <stint/elastic/detail/membership/rendezvous/verdict_fetch.hpp>

namespace stint::detail {

/// The role of the process that has created a claim, until it has a member list to seal. It asks
/// the last generation's processes to rejoin, counts their replies in a `join_tracker`, and assigns
/// the ranks. `protocol` owns a candidate for that time, and passes it the messages.
class candidate {
 public:
  /// `why` ended the previous generation, as far as this process knows.
  candidate(protocol_io& io, const job_shape& shape, const process& self, std::int64_t generation,
            member_list previous, fault why, instant now)
      : io_{&io},
        shape_{&shape},
        tracker_{shape, generation, std::move(previous), now},
        request_{generation, self.control, true, why.kind == fault_kind::stalled},
        fetch_{io, self.control, shape.heartbeat_timeout},
        self_{&self},
        fault_{std::move(why)},
        began_{now} {}

  const join_tracker& tracker() const { return tracker_; }
  /// For the view of the members that `decide` has returned.
  const settlement& last_vote() const { return last_vote_; }

  /// Why a join phase that is complete has not produced a member list.
  std::string wait_reason() const {
    if (!wait_reason_.empty()) return wait_reason_;
    return fmt::format("only {} of {} ranks are here", tracker_.present(), shape_->ranks);
  }

  beat_record beat() const { return {request_.generation, *self_, bootstrap_relays_.all()}; }

  /// Asks the last generation's members and the spares to rejoin. The inner nodes of the old tree
  /// act as relays for their leaves, unless such a node is the root, this process or the culprit.
  void request_rejoins(const member_status& own, std::map<process_id, process> spares) {
    tracker_.expect(*self_);
    tracker_.update(own, began_);
    if (fault_.kind == fault_kind::silent && fault_.culprit != self_->id())
      tracker_.update({fault_.culprit, peer_state::silent}, began_);

    const auto& last = tracker_.previous();
    const control_tree tree{last.size(), shape_->fan_out};
    std::vector<process_id> at_node(last.members.size());
    for (const auto& each : last.members) at_node.at(std::size_t(each.node)) = each.who.id();
    const auto relay_of = [&](int node) -> process_id {
      if (node == 0 || !tree.is_leaf(node) || tree.parent_of(node) == 0) return 0;
      const auto parent = at_node[std::size_t(tree.parent_of(node))];
      return parent != self_->id() && parent != fault_.culprit ? parent : 0;
    };
    std::vector<endpoint> direct;
    for (const auto& each : last.members) {
      if (each.who.id() == self_->id()) continue;
      const auto relay = relay_of(each.node);
      (relay != 0 ? relayed_[relay] : direct).push_back(each.who.control);
    }
    for (const auto& each : last.spares) spares[each.id()] = each;
    for (const auto& [id, spare] : spares) {
      if (id == self_->id() || last.has_member(id)) continue;
      tracker_.expect(spare);
      direct.push_back(spare.control);
    }
    for (const auto& each : direct) send_request(each);
  }

  /// Counts a join. Returns the sender's address, if this join phase knows the sender.
  std::optional<endpoint> on_join(process_id from, const join_message& join, instant now) {
    for (const auto& each : join.newcomers) {
      tracker_.expect(each);
      if (bootstrap_relays_.on_arrival(each.control, from)) io_->beat(beat());
    }
    for (const auto& each : join.statuses) {
      // A relay's batch can be older than what its former child has since said directly.
      if (each.id == from) first_hand_.insert(from);
      if (each.id == from || !first_hand_.contains(each.id)) tracker_.update(each, now);
    }
    if (const auto* sender = join.unasked_sender(from)) return sender->control;
    const auto requested = requested_.find(from);
    return requested != requested_.end() ? std::optional{requested->second} : std::nullopt;
  }

  /// Takes a verdict that is whole: this process's own last one, or one that it has asked for.
  void on_verdict(const verdict& whole) { fetch_.add(whole); }

  void on_lost(process_id peer, peer_state state, instant now) {
    fetch_.on_lost(peer);
    first_hand_.erase(peer);
    tracker_.update({peer, state}, now);
    bypass_relay(peer, now);
    // Nobody would report the death of a bootstrap relay's children. The living ones join again.
    for (const auto child : bootstrap_relays_.children_of(peer)) {
      if (!first_hand_.contains(child)) tracker_.update({child, peer_state::silent}, now);
    }
  }

  /// The new members, once the join phase is complete and enough have joined. Throws `config_error`
  /// if enough have come to start a job, but its mesh does not fit where they are.
  std::optional<member_list> decide(instant now) {
    if (now - began_ >= shape_->relay_wait() && !std::exchange(relays_checked_, true)) {
      for (const auto& [id, where] : std::map{requested_}) {
        if (tracker_.awaits(id)) bypass_relay(id, now);
      }
    }
    if (const auto mute = fetch_.overdue(now)) on_lost(mute, peer_state::silent, now);
    if (!tracker_.is_complete(now)) return std::nullopt;
    if (!completed_) {
      completed_ = now;
      if (auto news = fault_event(tracker_, fault_, *shape_)) io_->report(std::move(*news));
    }
    if (auto next = choose_members(now)) {
      auto settled = fetch_.settle(tracker_, now);
      if (!settled) return std::nullopt;
      last_vote_ = std::move(*settled);
      return next;
    }
    const auto grace = tracker_.survivors() > 0 ? save_after : shape_->join_timeout;
    if (now - *completed_ >= grace) request_save();
    return std::nullopt;
  }

 private:
  /// A replacement that comes at once should not have to wait for a save.
  static constexpr seconds save_after{1};

  std::optional<member_list> choose_members(instant now) {
    const int fewest = tracker_.fewest_ranks(now);
    wait_reason_.clear();
    if (shape_->usable(std::size_t(tracker_.present())) < fewest || tracker_.awaits_spares(now)) {
      return std::nullopt;
    }
    const auto& previous = tracker_.previous();
    const rank_assignment assignment{*shape_, previous, tracker_.joined(), tracker_.requests()};
    // A run that has trained is worth waiting for, and goes on with what there is.
    if (assignment.size() < shape_->ranks && previous.size() == 0 &&
        tracker_.have_all_arrived(now)) {
      throw config_error{assignment.shortfall()};
    }
    if (assignment.size() < fewest) {
      wait_reason_ =
          assignment.shortfall() + " once all of the job's processes are started with it";
      return std::nullopt;
    }
    auto next = assignment.assign(request_.generation);
    // Survivors without partners in their domains get no rank, which makes this a cold start.
    const auto is_new = [&](const member_entry& each) { return each.since == next.generation; };
    if (next.size() < tracker_.fewest_at_cold_start(now) &&
        std::ranges::all_of(next.members, is_new)) {
      wait_reason_ = fmt::format(
          "no survivor has partners in its NVLink domain; waiting for more "
          "processes up to the join timeout, before going on with {} ranks",
          next.size());
      return std::nullopt;
    }
    assign_nodes(next, tracker_.survivors() > 0 ? nodes_of(previous) : bootstrap_relays_.nodes());
    avoid_edges(next, shape_->fan_out, tracker_.silent_links());
    next.links.are_suspect = are_links_suspect(next);
    return next;
  }

  /// A link may be dead if a fault has had no culprit, if no survivor can tell what happened, or if
  /// a host is back that was left out for one.
  bool are_links_suspect(const member_list& next) const {
    const auto& previous = tracker_.previous();
    const bool is_unexplained =
        fault_.kind != fault_kind::none && tracker_.survivors() == previous.size();
    return is_unexplained || tracker_.survivors() == 0 ||
           std::ranges::any_of(next.members, [&](const member_entry& each) {
             return std::ranges::count(previous.left_out, each.who.host) > 0;
           });
  }

  void send_request(const endpoint& to) {
    auto request = request_;
    if (relayed_.contains(to.id)) request.forward_to = relayed_.at(to.id);
    requested_[to.id] = to;
    io_->send(to, request);
  }

  /// Asks the children of a lost or slow relay directly. Even those that have joined need a leader.
  void bypass_relay(process_id relay, instant now) {
    auto children = relayed_.extract(relay);
    if (!children) return;
    for (const auto& each : children.mapped()) send_request(each);
    tracker_.extend_wait(now);
  }

  /// Too few are left to train, so those that hold the newest step are asked, once, to save it.
  void request_save() {
    if (std::exchange(save_requested_, true)) return;
    const auto request = tracker_.make_save_request();
    for (const auto& each : tracker_.joined()) {
      each.id() == self_->id() ? io_->must_save(request) : io_->send(each.control, request);
    }
  }

  protocol_io* io_;
  const job_shape* shape_;
  join_tracker tracker_;
  rejoin_request request_;
  bootstrap_relays bootstrap_relays_{*shape_};
  verdict_fetch fetch_;
  settlement last_vote_;
  const process* self_;
  fault fault_;
  instant began_;
  std::map<process_id, std::vector<endpoint>> relayed_;  ///< The children of each relay.
  std::map<process_id, endpoint> requested_;  ///< Those that this process has asked directly.
  std::set<process_id> first_hand_;           ///< Those that have spoken for themselves.
  std::optional<instant> completed_;
  std::string wait_reason_;
  bool relays_checked_ = false;
  bool save_requested_ = false;
};

}  // namespace stint::detail
