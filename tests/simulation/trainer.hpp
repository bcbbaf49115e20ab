#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include <stint/elastic/detail/snapshot/redundancy.hpp>

#include "machine.hpp"

namespace simulation {

/// A model of the training thread and its watchdog: it restores, steps, saves and finishes.
class trainer final : public machine {
 public:
  using machine::machine;

  std::function<void()> replace_me;
  bool is_of_other_job = false;
  bool hangs = false;
  bool was_frozen = false;
  bool must_leave = false;
  bool tears_next_update = false;

  bool has_rank() const { return newest_view_.generation > ended_; }
  bool is_coordinator() const { return has_rank() && newest_view_.is_coordinator(); }
  bool is_unsecured() const { return unsecured_ > 0; }
  bool is_half_healed() const { return stage_ == stage::healing && !held_; }

  /// Asks for another rank, or to avoid a host, and has the generation end after the next step.
  void ask(const std::optional<avoided_host>& other) {
    later(0, [this, other] {
      if (!has_rank()) return;
      if (other) request_.avoided = {*other};
      if (!other) request_.other_than = newest_view_.rank();
      must_move_ = true;
      feed([&](protocol& state) { state.set_request(request_); });
    });
  }

 private:
  enum class stage : std::uint8_t { joining, offering, healing, stepping, draining, finishing };

  void generation_began(const local_view& view) override {
    shared().result.require(!is_of_other_job, "another job's process got a rank");
    shared().result.require(!has_left_, "a process that had left got a rank");
    shared().result.require(std::ssize(view.children) <= shared().shape.fan_out,
                            "too many children");
    shared().result.require(view.parent_rpc.port == static_cast<int>(view.parent.where.id),
                            "a member has the wrong address for its parent");
    check_failed_round(view);
    check_request(view);
    newest_view_ = view;
    if (stage_ == stage::joining) join();
  }

  /// Only a world of one replica or of a fixed size has no other rank, and only the minimum keeps a
  /// host that must leave.
  void check_request(const local_view& view) {
    const auto& shape = shared().shape;
    const auto& members = shared().sealed.at(view.generation).members;
    for (const auto& other : request_.avoided) {
      const auto elsewhere = std::ranges::count_if(
          members, [&](const member_entry& each) { return each.who.host != other.host; });
      const bool could_leave = !shared().has_racks && elsewhere < view.size &&
                               shape.usable(std::size_t(elsewhere)) >= shape.min_ranks;
      shared().result.require(
          !other.must_leave || !could_leave || shared().may_be_recorded_complete,
          "a host that had to leave got a rank");
      if (other.must_leave && !shared().sealed.at(view.generation).left_out.empty())
        shared().result.meet(danger::host_left_out);
    }
    must_move_ = false;
    const auto old_rank = std::exchange(request_.other_than, std::nullopt);
    if (!old_rank) return;
    const bool can_move = view.size > shape.granule && shape.min_ranks < shape.ranks;
    shared().result.require(view.rank() != *old_rank || !can_move,
                            "a process got the rank that it had given up");
    shared().result.meet(danger::rank_moved);
    later(0, [this] { feed([&](protocol& state) { state.set_request(request_); }); });
  }

  /// A vote fails only if no survivor gets its verdict.
  void check_failed_round(const local_view& next) {
    const auto failed = std::exchange(failed_round_, {});
    for (const auto& [who, since, node] : shared().sealed.at(next.generation).members) {
      const bool both_survive = std::max(since, next.self.since) <= failed.generation;
      shared().result.require(!both_survive || !shared().outcomes[failed].contains(who.id()),
                              "a vote had an outcome on some survivors only");
    }
  }

  void ended(std::int64_t generation, const fault& why, bool /*is_witness*/) override {
    was_faulty_ = why.kind != fault_kind::none;
    ended_ = generation;
  }

  void join() {
    stage_ = has_rank() ? stage::offering : stage::joining;
    later(0, [this, has_joined = has_rank()] {
      feed([](protocol& state) { state.set_joining(true); });
      if (has_joined) feed([](protocol& state) { state.set_joining(false); });
    });
    if (!has_rank()) return;
    view_ = newest_view_;
    round_ = {view_.generation};
    if (held_ && confirmed_in_ < view_.self.since) {
      if (shared().past.is_abandoned(*held_))
        shared().result.meet(danger::frozen_coordinator_wakes);
      if (shared().planted != bug::zombies_trusted) held_.reset();
    }
    vote(round_kind::exchange);
  }

  void vote(round_kind kind) {
    later(shared().time.between(0.001, kind == round_kind::step ? shared().longest_step : 0.003),
          [this, kind] {
            if (hangs) return watch(false);
            auto mine = vote_set::of(view_.rank(), held_ ? checkpoint_name(*held_) : "");
            mine.busy = unsecured_ > 0;
            mine.checksum = must_leave || must_move_ ? 1 : 0;
            mine.ends_generation = stage_ == stage::draining;
            if (stage_ == stage::offering || stage_ == stage::healing)
              mine.tags[std::string(shared().large_bytes, 'x')];
            if (stage_ == stage::offering) collect_and_scatter(mine);
            ++votes_;
            watch(true);
            feed([&](protocol& state) { state.vote(view_.generation, kind, mine); });
          });
  }

  /// Each rank sends the coordinator a value, and is sent one by it.
  void collect_and_scatter(vote_set& mine) const {
    mine.parts[view_.coordinator.rank][view_.rank()];
    for (int to = 0; view_.is_coordinator() && to < view_.size; ++to) mine.parts[to][view_.rank()];
  }

  void check_parts(vote_set votes) const {
    const auto senders = std::ssize(votes.parts[view_.rank()]);
    const bool is_cut_short = senders == 0 && view_.generation <= ended_;
    const bool has_own = senders == (view_.is_coordinator() ? view_.size : 1) || is_cut_short;
    shared().result.require(has_own && votes.parts.size() == 1, "a rank got the wrong parts");
  }

  void watch(bool is_waiting) {
    const double limit = shared().shape.hang_timeout.count() * (is_waiting ? 1 : 2);
    later(limit, [this, vote = votes_, generation = view_.generation] {
      if (vote != votes_) return;
      feed([&](protocol& state) { state.abandon(generation, fault_kind::stalled, "timed out"); });
    });
  }

  void vote_decided(const std::optional<vote_set>& votes) override {
    ++votes_;
    if (!votes) {
      if (stage_ != stage::finishing) failed_round_ = round_;
      return join();
    }
    shared().outcomes[round_].insert(id);
    ++round_.round;
    if (stage_ == stage::finishing) {
      shared().completed = true;
      return;
    }
    if (stage_ == stage::draining) return is_leaver_ ? exit_slowly() : leave();
    if (stage_ == stage::offering) {
      check_parts(*votes);
      choose(*votes);
    } else if (stage_ == stage::healing) {
      held_ = secured_ = pending_ = start_;
    } else {
      step(*votes);
    }
    if (held_ && stage_ != stage::offering) confirmed_in_ = view_.generation;
    if (view_.generation <= ended_ || (stage_ == stage::stepping && !held_)) return leave();
    if (stage_ == stage::offering) {
      stage_ = stage::healing;
      return vote(round_kind::exchange);
    }
    if (stage_ == stage::stepping && votes->checksum > 0) {
      stage_ = stage::draining;
      is_leaver_ = must_leave;
      return vote(is_leaver_ ? round_kind::departure : round_kind::exchange);
    }
    stage_ = held_->step < shared().steps ? stage::stepping : stage::finishing;
    vote(stage_ == stage::stepping ? round_kind::step : round_kind::finish);
  }

  void leave() {
    later(0, [this, generation = view_.generation] {
      feed([&](protocol& state) {
        state.mark_responsive(generation);
        state.abandon(generation, fault_kind::reported, "it left");
      });
      join();
    });
  }

  /// If a fault has cut its last vote short, it may have joined the next generation to settle that.
  void exit_slowly() {
    has_left_ = !was_faulty_;
    if (has_left_) shared().result.meet(danger::slow_leaver);
    later(shared().time.between(0, 0.3), [this] { replace_me(); });
  }

  void choose(const vote_set& offers) {
    std::vector<std::string> states;
    states.reserve(offers.answers.size());
    for (const auto& [state, ranks] : offers.answers) states.push_back(state);
    const bool all_hold = std::erase(states, "") == 0;
    // Survivors that differ mean that a step was applied by some of them only.
    shared().result.require(states.size() <= 1, "survivors hold different steps");
    auto live = states.empty() ? std::nullopt : version_named(states.back());
    if (shared().sharded && !all_hold) live.reset();
    std::set<int> hosts;
    for (const auto& each : members()) hosts.insert(std::stoi(each.host));
    start_ = shared().past.start_of(view_.generation, live, hosts);
    if (held_ != start_) held_.reset();
  }

  void step(const vote_set& votes) {
    shared().result.require(votes.answers.size() == 1, "a step mixed different states");
    if (view_.generation <= ended_ && was_faulty_) shared().result.meet(danger::vote_cut_short);
    const version before = *held_;
    held_ = {view_.generation, before.step + 1};
    shared().past.apply(before, *held_);
    if (std::exchange(tears_next_update, false)) {
      shared().result.meet(danger::torn_state);
      return held_.reset();
    }
    if (shared().sharded && !votes.busy) take_snapshot();
    if (held_->step % 2 != 0) return;
    later(shared().time.between(0, shared().longest_write),
          [this, at = *held_, ranks = view_.size] { shared().past.finish_shard(at, ranks); });
  }

  void take_snapshot() {
    secured_ = std::exchange(pending_, *held_);
    const auto all = members();
    const auto keepers = choose_keepers(all);
    const auto copy_to = [&](process_id writer, double delay) {
      ++unsecured_;
      const history::snapshot_shard copy{*held_, view_.rank(), view_.size, writer};
      later(delay, [this, copy, secured = secured_] {
        --unsecured_;
        const auto* keeper = shared().machines.at(copy.writer);
        if (keeper->alive && !shared().separates(id, keeper->id))
          shared().past.put(keeper->host, copy, secured);
      });
    };
    copy_to(id, shared().time.between(0, 0.005));
    if (keepers.empty()) return;
    copy_to(all[std::size_t(keepers[std::size_t(view_.rank())])].id(),
            shared().time.between(0.005, 0.03));
  }

  std::vector<process> members() const {
    std::vector<process> all;
    for (const auto& each : shared().sealed.at(view_.generation).members) all.push_back(each.who);
    return all;
  }

  void finished() override {
    later(0, [this] { die(); });
  }

  void failed(const std::exception_ptr& /*why*/) override {
    shared().result.require(is_of_other_job, "a process gave up");
    shared().result.meet(danger::another_job);
    finished();
  }

  void must_restart(const std::string& /*why*/) override {
    shared().result.require(hangs || was_frozen, "a healthy process was evicted as hung");
    shared().result.meet(danger::hung_thread);
    later(0, [this] { replace_me(); });
  }

  void section_changed(bool /*anybody*/) override {}
  void must_save(const save_request& /*order*/) override {}
  void report(stint::event /*news*/) override {}

  local_view newest_view_;  ///< As the protocol has it.
  local_view view_;         ///< Of the generation that the training thread is in.
  std::int64_t ended_ = 0;
  bool was_faulty_ = false;
  rank_request request_;
  bool must_move_ = false;
  bool is_leaver_ = false;
  bool has_left_ = false;
  stage stage_ = stage::joining;
  std::int64_t votes_ = 0;
  round_id round_;  ///< Of its next or open vote.
  round_id failed_round_;

  std::optional<version> held_;
  std::int64_t confirmed_in_ = 0;
  version start_;
  version secured_;
  version pending_;
  int unsecured_ = 0;
};

}  // namespace simulation
