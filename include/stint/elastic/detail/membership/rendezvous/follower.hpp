#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <stint/elastic/detail/membership/failure_detector.hpp>
#include <stint/elastic/detail/membership/protocol_io.hpp>
#include <stint/elastic/detail/membership/rendezvous/relays.hpp>

namespace stint::detail {

/// The role of a process that joins another's generation. It watches its *leader*, which is the
/// candidate or a relay, and may itself be the relay of further processes. `protocol` owns one.
class follower {
 public:
  follower(protocol_io& io, failure_detector& detector, const job_shape& shape, const process& self)
      : io_{&io}, detector_{&detector}, shape_{&shape}, self_{&self} {}

  const endpoint& leader() const { return leader_; }
  bool has_heard_leader() const { return in_touch_since_.has_value(); }
  bool has_batch() const { return relay_.has_batch(); }

  /// Members go straight to the candidate. Newcomers to a large job go through a bootstrap relay,
  /// unless they have `given_up` on one. Nothing if the relays are worth waiting for.
  std::optional<endpoint> choose_leader(const survey& run, bool has_given_up) {
    const auto& relays = run.bootstrap_relays;
    if (!run.is_member && run.sealed != run.newest->generation) {
      if (!relays.empty() && !has_given_up) return relays[self_->id() / 2 % relays.size()];
      const bool volunteers = bootstrap_relays::volunteers(self_->id(), *shape_);
      if (!volunteers && ++waits_for_relays_ <= 2) return std::nullopt;
    }
    return run.newest->coordinator.control;
  }

  /// The process is in touch with a join phase: its leader has answered, or it leads one itself.
  void note_contact(instant now) { in_touch_since_ = now; }

  /// The process turns to a newer generation. Unless one side backs off now, two sides without a
  /// majority would void each other's claims for ever.
  void move_on(instant now) {
    if (in_touch_since_ && now - *in_touch_since_ > shape_->majority_wait() * 1.5)
      backs_off_ = true;
  }

  /// Joins through a leader that has asked for it, and passes the request on as a relay.
  void answer(const rejoin_request& request, const member_status& own, instant now) {
    generation_ = request.generation;
    leader_ = request.reply_to;
    in_touch_since_ = now;
    detector_->watch(leader_, now);
    report(own);
    relay_ = join_relay{request.forward_to};
    for (const auto& child : request.forward_to) {
      io_->send(child, rejoin_request{generation_, self_->control, false, request.after_stall});
    }
  }

  /// Joins through a leader that the records name. Only a process that `was_member` has a reason to
  /// give up early on a silent one: it may claim instead.
  void join_unasked(std::int64_t generation, const endpoint& leader, const member_status& own,
                    bool was_member, instant now) {
    generation_ = generation;
    leader_ = leader;
    in_touch_since_.reset();
    const auto usual = was_member ? shape_->follower_wait() : shape_->heartbeat_timeout;
    detector_->watch(leader_, now, backs_off_ ? 2 * shape_->minority_wait() : usual);
    io_->send(leader_, join_message{generation_, {own}, {*self_}});
  }

  void report(const member_status& own) { io_->send(leader_, join_message{generation_, {own}}); }

  /// Takes the join of a newcomer or of a child for the leader. False if the sender is neither.
  bool relay(process_id from, const join_message& join, instant now) {
    if (const auto* newcomer = join.unasked_sender(from)) relay_.add_newcomer(*newcomer);
    if (!relay_.children().contains(from)) return false;
    detector_->watch(relay_.children().at(from), now);
    if (relay_.add(join.statuses.at(0))) flush();
    return true;
  }

  void on_lost(process_id peer, peer_state state) {
    if (relay_.children().contains(peer) && relay_.add({peer, state})) flush();
  }

  void flush() {
    if (relay_.has_batch()) io_->send(leader_, relay_.take_batch(generation_));
  }

  /// Tells the processes that have joined through this one to look elsewhere.
  void release_children(const generation_ended& ended) {
    for (const auto& [id, child] : relay_.children()) io_->send(child, ended);
    relay_ = {};
  }

  /// The join phase is over. A spare's leader is the coordinator from now on.
  void on_view(const membership_view& view) {
    flush();
    relay_ = {};
    leader_ = view.coordinator.where;
    in_touch_since_.reset();
    backs_off_ = false;
  }

 private:
  protocol_io* io_;
  failure_detector* detector_;
  const job_shape* shape_;
  const process* self_;
  std::int64_t generation_ = 0;
  endpoint leader_;
  std::optional<instant> in_touch_since_;
  join_relay relay_;
  int waits_for_relays_ = 0;
  bool backs_off_ = false;  ///< It waits out a candidate that it cannot reach, and does not claim.
};

}  // namespace stint::detail
