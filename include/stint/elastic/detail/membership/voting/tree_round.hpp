#pragma once

#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/local_view.hpp>
#include <stint/elastic/detail/membership/protocol_io.hpp>
#include <stint/net/detail/endpoint.hpp>

// What a member passes along the control tree: ballots, verdicts, and who is in a section.
namespace stint::detail {

/// Tells a member whether any rank is in a declared section, during which nobody counts as hung. It
/// has one flag for the member, and one for the part of the tree behind each neighbour. The flag
/// sent to a neighbour leaves out that neighbour's own, or the two would echo it for ever.
class section_flags {
 public:
  /// Returns whether the flag of `source` has changed.
  bool set(process_id source, bool in_section) {
    return in_section ? sources_.insert(source).second : sources_.erase(source) > 0;
  }

  void forget_all_but(process_id self) {
    std::erase_if(sources_, [&](process_id each) { return each != self; });
    sent_.clear();
  }

  bool any() const { return !sources_.empty(); }

  bool has_changed_for(process_id neighbour) const {
    return any_except(neighbour) != sent_.contains(neighbour);
  }

  bool flag_to_send(process_id neighbour) {
    sent_.erase(neighbour);
    if (any_except(neighbour)) sent_.insert(neighbour);
    return any_except(neighbour);
  }

 private:
  bool any_except(process_id neighbour) const {
    return sources_.size() > sources_.count(neighbour);
  }

  std::set<process_id> sources_;
  std::set<process_id> sent_;  ///< The neighbours that were last sent `true`.
};

/// One member's part in the rounds of voting, for `protocol`: it merges its subtree's ballots on
/// the way up and forwards the verdict down. It outlives generations, to remember the vote that the
/// member still waits on and the last verdict that it saw.
class tree_round {
 public:
  tree_round(protocol_io& io, process_id self) : io_{&io}, self_{self} {}

  /// The view of the last generation in which the process had a rank.
  const local_view& view() const { return view_; }
  const std::optional<verdict>& last_verdict() const { return last_verdict_; }
  bool is_waiting() const { return waiting_; }
  round_kind kind() const { return kind_; }

  /// What the member tells a candidate. Thousands do so at once, so it must be small.
  member_status status() const {
    member_status own{.id = self_, .last_step = last_step_};
    if (last_verdict_ && last_verdict_->is_large) {
      own.last_verdict = {{last_verdict_->generation, last_verdict_->round}, false, true};
    } else {
      own.last_verdict = last_verdict_;
    }
    if (waiting_) own.open_vote = round_id::of(subtree_);
    return own;
  }

  /// Enters a generation, and forwards to each child its part of the update.
  void begin(const view_update& update, int fan_out) {
    view_ = local_view::from(update, fan_out);
    subtree_ = {view_.generation};
    voted_.clear();
    ranks_below_.clear();
    for (const auto& [node, part] : view_.split_for_children(update)) {
      const auto& child = part.subtree[0].where;
      for (const auto& each : part.subtree) ranks_below_[child.id].push_back(each.rank);
      io_->send(child, part);
    }
    sections_.forget_all_but(self_);
    send_section_flags();
    io_->generation_began(view_);
  }

  /// Tells the neighbours first, so that they learn of the fault before they feel its effects.
  void end(const fault& why, process_id sender) {
    for (const auto& each : view_.neighbours()) {
      if (why.kind == fault_kind::none || each.id == sender) continue;
      io_->send(each, generation_ended{view_.generation, why});
    }
    // The children of a lost member leave the report to its parent, or to node 1 if it had none.
    const bool defers =
        why.culprit == view_.parent.where.id && why.culprit != 0 && view_.self.node != 1;
    io_->ended(view_.generation, why, sender == 0 && !defers);
  }

  void send_to_children(const message& content) {
    for (const auto& [id, child] : view_.children) io_->send(child.where, content);
  }

  /// Starts the member's wait for a verdict, and returns its own ballot for `collect`.
  ballot cast(round_kind kind, const vote_set& answer) {
    kind_ = kind;
    waiting_ = true;
    return {view_.generation, subtree_.round, answer};
  }

  /// Adds a ballot. Once the subtree has voted, sends the sum up, or on the coordinator returns it.
  std::optional<ballot> collect(process_id from, const ballot& vote) {
    if (vote.generation != subtree_.generation || vote.round != subtree_.round) return std::nullopt;
    const bool may_vote = from == self_ || view_.children.contains(from);
    if (!may_vote || !voted_.insert(from).second) return std::nullopt;
    subtree_.votes.merge(vote.votes);
    if (voted_.size() <= view_.children.size()) return std::nullopt;
    subtree_.votes.drop_if_too_large();
    ballot all{vote.generation, vote.round, std::exchange(subtree_.votes, {})};
    if (view_.is_coordinator()) return all;
    io_->send(view_.parent.where, all);
    return std::nullopt;
  }

  /// If this is the verdict that the member waits for, forwards it and moves to the next round.
  bool accept(const verdict& result) {
    if (!remember(result)) return false;
    for (const auto& [id, child] : view_.children) {
      io_->send(child.where, result.cut_to(ranks_below_.at(id)));
    }
    ++subtree_.round;
    voted_.clear();
    return true;
  }

  /// Decides a vote that a fault cut short, by the newest verdict that any survivor saw. Only its
  /// record completes a job, so a vote to finish always fails here and is held again.
  void resolve(const std::optional<verdict>& seen) {
    if (!waiting_) return;
    const bool decided = seen && kind_ != round_kind::finish && remember(*seen);
    waiting_ = false;
    io_->vote_decided(decided ? std::optional{seen->votes} : std::nullopt);
  }

  heartbeat heartbeat_for(process_id peer) {
    return {view_.is_neighbour(peer) && sections_.flag_to_send(peer)};
  }

  void set_in_section(process_id source, bool in_section, bool is_active) {
    if (sections_.set(source, in_section) && is_active) send_section_flags();
  }

 private:
  /// The largest verdict, other than a step's, that every member sends to a candidate.
  static constexpr std::size_t small_verdict_bytes = 1024;

  /// Ends the wait and returns true, if `result` answers the member's open vote.
  bool remember(const verdict& result) {
    if (!waiting_ || round_id::of(result) != round_id::of(subtree_)) return false;
    waiting_ = false;
    auto& kept = last_verdict_.emplace(result.cut_to({}));
    kept.votes.counts.clear();
    kept.votes.samples.clear();
    if (kind_ == round_kind::step) {
      last_step_ = {result.generation, result.round, view_.rank()};
    } else {
      kept.is_large = kept.votes.bytes() > small_verdict_bytes;
    }
    return true;
  }

  void send_section_flags() {
    for (const auto& each : view_.neighbours()) {
      if (sections_.has_changed_for(each.id)) io_->send(each, heartbeat_for(each.id));
    }
    io_->section_changed(sections_.any());
  }

  protocol_io* io_;
  process_id self_;
  local_view view_;
  std::map<process_id, std::vector<int>> ranks_below_;  ///< Each child's subtree.
  ballot subtree_;  ///< The present round, and its votes so far.
  std::set<process_id> voted_;
  section_flags sections_;
  std::optional<verdict> last_verdict_;
  step_mark last_step_;
  round_kind kind_ = round_kind::exchange;
  bool waiting_ = false;
};

}  // namespace stint::detail
