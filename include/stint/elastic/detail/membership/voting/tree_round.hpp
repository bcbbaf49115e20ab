#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <stint/elastic/detail/membership/local_view.hpp>
#include <stint/elastic/detail/membership/protocol_io.hpp>
#include <stint/elastic/detail/membership/voting/section_flags.hpp>
#include <stint/elastic/detail/membership/voting/vote_aggregator.hpp>

namespace stint::detail {

/// A member's dealings with its neighbours in the tree, and what it remembers of votes from one
/// generation to the next: the one that it is waiting on, and the last that it can vouch for.
class tree_round {
 public:
  tree_round(protocol_io& io, process_id self) : io_{&io}, memory_{self} {}

  /// In the last generation in which it had a rank.
  const local_view& place() const { return place_; }
  const member_status& attendance() const { return memory_; }
  bool is_waiting() const { return waiting_; }
  round_kind kind() const { return kind_; }

  void begin(const view_update& answer, int fan_out) {
    place_ = local_view::from(answer, fan_out);
    box_ = vote_aggregator{place_};
    for (const auto& [node, part] : place_.pass_on(answer)) io_->send(part.subtree[0].where, part);
    sections_.forget_all_but(memory_.id);
    spread_excuses();
    io_->seated(place_);
  }

  /// The others hear first, so that they learn the cause before its effects.
  void end(const fault& why, process_id informant) {
    for (const auto& each : place_.neighbours()) {
      if (why.kind == fault_kind::none || each.id == informant) continue;
      io_->send(each, generation_ended{place_.generation, why});
    }
    const bool defers =
        why.culprit == place_.parent.where.id && why.culprit != 0 && place_.self.node != 1;
    io_->ended(place_.generation, why, informant == 0 && !defers);
  }

  void tell_children(const message& content) {
    for (const auto& [id, child] : place_.children) io_->send(child.where, content);
  }

  ballot cast(round_kind kind, const vote_set& answer) {
    kind_ = kind;
    waiting_ = true;
    return {place_.generation, box_.round(), answer};
  }

  /// Passes a complete subtree's answers up. The coordinator gets everybody's back.
  std::optional<ballot> collect(process_id from, const ballot& vote) {
    auto subtree = box_.add(from, vote);
    if (!subtree || place_.is_coordinator()) return subtree;
    io_->send(place_.parent.where, *subtree);
    return std::nullopt;
  }

  /// Whether this is the verdict that it was waiting for, which it then passes down.
  bool accept(const verdict& result) {
    if (!remember(result)) return false;
    tell_children(result);
    box_.next_round();
    return true;
  }

  /// Ends a wait with what the survivors saw. Completing the job is left to its record, so those
  /// who are still here vote on that again.
  void settle(const std::optional<verdict>& seen) {
    if (!waiting_) return;
    const bool decided = seen && kind_ != round_kind::finish && remember(*seen);
    waiting_ = false;
    io_->settled(decided ? std::optional{seen->votes} : std::nullopt);
  }

  heartbeat heartbeat_for(process_id peer) {
    return {place_.is_neighbour(peer) && sections_.tell(peer)};
  }

  void excuse(process_id source, bool excused, bool is_seated) {
    if (sections_.note(source, excused) && is_seated) spread_excuses();
  }

 private:
  bool remember(const verdict& result) {
    if (!waiting_ || result.generation != place_.generation || result.round != box_.round()) {
      return false;
    }
    waiting_ = false;
    memory_.last_seen = result;
    memory_.last_seen->votes.counts.clear();  // Every member sends this to a roll call.
    if (kind_ == round_kind::step) {
      memory_.last_step = {result.generation, result.round, place_.rank()};
    }
    return true;
  }

  void spread_excuses() {
    for (const auto& each : place_.neighbours()) {
      if (sections_.is_news_to(each.id)) io_->send(each, heartbeat_for(each.id));
    }
    io_->excused(sections_.any());
  }

  protocol_io* io_;
  local_view place_;
  vote_aggregator box_;
  section_flags sections_;
  member_status memory_;
  round_kind kind_ = round_kind::exchange;
  bool waiting_ = false;
};

}  // namespace stint::detail
