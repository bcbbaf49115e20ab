#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include <stint/elastic/detail/membership/protocol.hpp>

#include "universe.hpp"

namespace simulation {

/// One simulated process: the real protocol and records, over a simulated network, store and clock.
/// `trainer` adds the training thread.
class machine : public protocol_io {
 public:
  machine(universe& in, process_id identity, int where, const job_shape& shape)
      : id{identity},
        host{where},
        self{.control = {id},
             .state_port = static_cast<int>(id),
             .host = std::to_string(host),
             .launch = "launch",
             .mark = {static_cast<int>(id)},
             .where = {in.has_racks ? std::to_string(host % 2) : ""},
             .has_nvlink = in.has_racks},
        shared_{&in},
        protocol_{*this, self, shape, 1},
        records_{in.store,
                 [&in](const process_mark& mark) {
                   return in.deaths_are_provable && !in.machines.at(process_id(mark.pid))->alive;
                 },
                 in.kept_generations} {}

  void boot() { feed(&protocol::on_tick); }

  void die() {
    if (!std::exchange(alive, false)) return;
    shared_->trace(id, [] { return "ends"; });
    died_at_ = shared_->time.now();
    for (auto& [peer, channel] : links_) reset(peer, channel);
  }

  void thaw() {
    frozen = false;
    catch_up();
  }

  /// Runs this process's next store call, which may be in the middle of another process's.
  void serve_next_store_call() {
    if (store_calls_.empty() || is_in_store_call_ || !alive || frozen) return;
    is_in_store_call_ = true;
    const auto store_call = std::move(store_calls_.front());
    store_calls_.pop_front();
    input reply;
    try {
      reply = store_call();
    } catch (const stint::storage_error&) {
      reply = [](protocol& state) { state.on_store_error("simulated"); };
    }
    is_in_store_call_ = false;
    if (reply) later(0.001, [this, reply] { feed(reply); });
  }

  const process_id id;
  const int host;
  const process self;
  bool alive = true;
  bool frozen = false;

 protected:
  using input = std::function<void(protocol&)>;

  universe& shared() const { return *shared_; }

  /// Runs on this process's clock: late if it is frozen, never if it is dead.
  void later(double delay, std::function<void()> action) {
    when(shared_->time.in(delay), std::move(action));
  }

  void feed(const input& news) {
    news(protocol_.at(shared_->time.now()));
    const auto next = protocol_.next_tick();
    if (next >= next_tick_) return;
    when(next_tick_ = next, [this, next] {
      if (next != next_tick_) return;
      next_tick_ = instant::max();
      feed(&protocol::on_tick);
    });
  }

 private:
  struct link {
    instant free;   ///< Messages arrive in order.
    int epoch = 0;  ///< Rises when either end drops the link, which loses what is on it.
  };

  void when(instant time, std::function<void()> action) {
    shared_->time.at(time, [this, action = std::move(action)]() mutable {
      backlog_.push_back(std::move(action));
      catch_up();
    });
  }

  void catch_up() {
    for (; alive && !frozen && !backlog_.empty(); backlog_.pop_front()) backlog_.front()();
  }

  instant arrival(process_id peer, link& channel) const {
    auto& time = shared_->time;
    const double delay = time.one_in(200) ? time.between(0, 0.04) : time.between(0.0001, 0.002);
    channel.free = std::max(channel.free, time.in(delay));
    if (shared_->separates(id, peer)) channel.free = std::max(channel.free, shared_->healed);
    return channel.free;
  }

  void lose(process_id peer, instant time, bool is_dead) {
    when(time, [=, this] { feed([&](protocol& state) { state.on_lost(peer, "lost", is_dead); }); });
  }

  void reset(process_id peer, link& channel) {
    auto* other = shared_->machines.at(peer);
    other->when(arrival(peer, channel), [this, other, epoch = ++channel.epoch] {
      if (alive && other->links_[id].epoch >= epoch) return;
      other->links_[id].epoch = epoch;
      other->feed([&](protocol& state) { state.on_lost(id, "closed", true); });
    });
  }

  void disconnect(process_id peer) override { reset(peer, links_[peer]); }

  void send(const endpoint& to, const message& content) override {
    std::visit([&](const auto& each) { this->check(to.id, each); }, content);
    auto* peer = shared_->machines.at(to.id);
    auto& channel = links_[to.id];
    if (shared_->separates(id, to.id) && shared_->reports_unreachable) {
      reset(to.id, channel);
      return lose(to.id, shared_->time.in(0.001),
                  shared_->planted == bug::unreachable_taken_for_dead);
    }
    const auto due = arrival(to.id, channel);
    if (!peer->alive) return lose(to.id, due, true);
    peer->links_[id];
    // What is still under way at a crash is lost, so some peers get a verdict and some do not.
    peer->when(due, [=, this, epoch = channel.epoch, sent = as_sent(content)] {
      if ((!alive && due >= died_at_) || peer->links_[id].epoch != epoch) return;
      if (!std::holds_alternative<heartbeat>(sent)) {
        shared_->trace(peer->id, [&] {
          return fmt::format("from {}, message {} {}", id, sent.index(),
                             std::visit([](const auto& each) { return write_json(each); }, sent));
        });
      }
      peer->feed([&](protocol& state) { state.on_message(id, sent); });
    });
  }

  // What a message may carry.

  void check(process_id /*receiver*/, const auto& /*other*/) const {}

  void check(process_id /*receiver*/, const verdict_copy& /*copy*/) const {
    shared_->result.meet(danger::large_verdict_fetched);
  }

  void check(process_id /*receiver*/, const join_message& join) const {
    for (const auto& each : join.statuses) {
      shared_->result.require(!is_large(each.last_verdict), "a join carried a large verdict");
    }
  }

  void check(process_id /*receiver*/, const view_update& update) const {
    // A later generation may have brought the verdict meanwhile.
    if (update.generation < shared_->sealed.rbegin()->first) return;
    const auto awaits = [&](const tree_node& member) {
      return !shared_->outcomes[round_id::of(*update.newest_verdict)].contains(member.where.id);
    };
    shared_->result.require(!is_large(update.newest_verdict) ||
                                std::ranges::any_of(update.subtree, awaits) ||
                                update.subtree.size() == std::size_t(update.size),
                            "a large verdict went where nobody waits for it");
  }

  bool is_large(const std::optional<verdict>& sent) const {
    return sent && sent->votes.bytes() >= shared_->large_bytes;
  }

  void check(process_id receiver, const verdict& result) const {
    const auto& all = shared_->sealed.at(result.generation);
    const control_tree tree{all.size(), shared_->shape.fan_out};
    for (const auto& [rank, values] : result.votes.parts) {
      const int top = nodes_of(all).at(receiver);
      int node = all.at(rank).node;
      while (node > top) node = tree.parent_of(node);
      shared_->result.require(node == top, "a part went into the wrong subtree");
    }
  }

  message as_sent(message content) const {
    if (auto* update = std::get_if<view_update>(&content)) {
      if (shared_->planted == bug::newest_verdict_dropped) update->newest_verdict.reset();
    } else if (auto* join = std::get_if<join_message>(&content)) {
      for (auto& each : join->statuses) {
        if (shared_->planted == bug::requests_dropped) each.request = {};
        if (shared_->planted == bug::silent_neighbours_untold) each.silent_neighbour = 0;
      }
    } else if (const auto* request = std::get_if<rejoin_request>(&content);
               request && !request->from_candidate) {
      shared_->result.meet(danger::deep_tree);
    }
    return content;
  }

  void call_store(std::function<input()> store_call) {
    auto& time = shared_->time;
    if (time.now() < shared_->store_stall_ends) shared_->result.meet(danger::store_stalls);
    store_free_ =
        std::max({store_free_, time.in(time.between(0.0005, 0.008)), shared_->store_stall_ends});
    store_calls_.push_back(std::move(store_call));
    when(store_free_, [this] { serve_next_store_call(); });
  }

  /// A generation that follows a finished one is given no members.
  void note_predecessor(std::int64_t generation, std::int64_t before) const {
    if (before == 0 && shared_->may_be_recorded_complete) before = generation - 1;
    shared_->result.require(shared_->predecessors.emplace(generation, before).second,
                            "a generation was claimed twice");
  }

  bool is_pruned(std::int64_t generation, const char* record) const {
    const auto key = fmt::format("generations/{:08}.{}.json", generation, record);
    return shared_->sealed.upper_bound(generation) != shared_->sealed.end() &&
           !shared_->store.objects->contains(key);
  }

  void take_survey(const survey_request& request) override {
    call_store([this, request]() -> input {
      return [run = records_.take_survey(request)](protocol& state) { state.on_survey(run); };
    });
  }

  void try_claim(const claim& mine) override {
    claimed_at_ = shared_->time.now();
    call_store([this, mine]() -> input {
      shared_->trace(id, [&] { return fmt::format("claims {}", mine.generation); });
      shared_->newest_claim = std::max(shared_->newest_claim, mine.generation);
      if (is_pruned(mine.generation, "claim"))
        shared_->result.meet(danger::pruned_generation_claimed);
      const auto previous = records_.try_claim(mine);
      if (previous) note_predecessor(mine.generation, previous->generation);
      return [number = mine.generation, previous](protocol& state) {
        state.on_claimed(number, previous);
      };
    });
  }

  void try_seal(const member_list& all) override {
    const auto is_new = [&](const member_entry& each) { return each.since == all.generation; };
    const bool is_cold = std::ranges::all_of(all.members, is_new);
    const bool has_waited = shared_->time.now() - claimed_at_ >= shared_->shape.join_timeout;
    shared_->result.require(!is_cold || has_waited || all.size() == shared_->shape.ranks,
                            "a job without survivors did not wait for its ranks");
    call_store([this, all]() -> input {
      if (is_pruned(all.generation, "seal")) shared_->result.meet(danger::pruned_generation_sealed);
      const bool won = records_.try_seal(all);
      if (won) shared_->sealed[all.generation] = all;
      const bool is_cut_off =
          shared_->time.now() < shared_->healed && shared_->cut_off.contains(id);
      shared_->result.require(
          !won || !is_cut_off || !shared_->minority_must_lose || shared_->completed,
          "a rank that was cut off evicted the rest");
      return [number = all.generation, won](protocol& state) { state.on_sealed(number, won); };
    });
  }

  void record_finish(std::int64_t generation) override {
    call_store([this, generation]() -> input {
      shared_->may_be_recorded_complete = true;
      records_.record_finish(generation);
      return &protocol::on_finish_recorded;
    });
  }

  void beat(const beat_record& record) override {
    if (store_calls_.size() > 1) return;
    call_store([this, record]() -> input {
      try {
        records_.beat(record);
      } catch (const stint::storage_error&) {  // NOLINT(bugprone-empty-catch): as in a real job.
      }
      return nullptr;
    });
  }

  universe* shared_;
  protocol protocol_;
  generation_records records_;
  instant next_tick_ = instant::max();
  instant died_at_;
  instant claimed_at_;
  std::deque<std::function<void()>> backlog_;
  std::map<process_id, link> links_;
  std::deque<std::function<input()>> store_calls_;
  bool is_in_store_call_ = false;
  instant store_free_;
};

}  // namespace simulation
