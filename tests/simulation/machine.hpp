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

/// A process's side of the network and the store, around the real protocol and records.
class machine : public protocol_io {
 public:
  machine(universe& in, process_id identity, int where, const job_shape& shape)
      : id{identity},
        host{where},
        self{.control = {id},
             .host = std::to_string(host),
             .launch = "launch",
             .mark = {static_cast<int>(id)},
             .where = {in.has_racks ? std::to_string(host % 2) : ""},
             .has_nvlink = in.has_racks},
        home_{&in},
        protocol_{*this, self, shape, 1},
        records_{in.store, [&in](const process_mark& mark) {
                   return in.deaths_are_provable && !in.machines.at(process_id(mark.pid))->alive;
                 }} {}

  void boot() { feed(&protocol::on_tick); }

  void die() {
    if (!std::exchange(alive, false)) return;
    home_->trace(id, [] { return "ends"; });
    died_at_ = home_->time.now();
    for (auto& [peer, line] : links_) reset(peer, line);
  }

  void thaw() {
    frozen = false;
    catch_up();
  }

  /// Lets the store begin on this process's next question, in the middle of another's.
  void serve_next_question() {
    if (questions_.empty() || is_asking_ || !alive || frozen) return;
    is_asking_ = true;
    const auto question = std::move(questions_.front());
    questions_.pop_front();
    input reply;
    try {
      reply = question();
    } catch (const stint::storage_error&) {
      reply = [](protocol& state) { state.on_store_error("simulated"); };
    }
    is_asking_ = false;
    if (reply) later(0.001, [this, reply] { feed(reply); });
  }

  const process_id id;
  const int host;
  const process self;
  bool alive = true;
  bool frozen = false;

 protected:
  using input = std::function<void(protocol&)>;

  universe& home() const { return *home_; }

  /// Runs on this process's clock: late if it is frozen, never if it is dead.
  void later(double delay, std::function<void()> action) {
    when(home_->time.in(delay), std::move(action));
  }

  void feed(const input& news) {
    news(protocol_.at(home_->time.now()));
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
    home_->time.at(time, [this, action = std::move(action)]() mutable {
      backlog_.push_back(std::move(action));
      catch_up();
    });
  }

  void catch_up() {
    for (; alive && !frozen && !backlog_.empty(); backlog_.pop_front()) backlog_.front()();
  }

  instant arrival(process_id peer, link& line) const {
    auto& time = home_->time;
    const double delay = time.one_in(200) ? time.between(0, 0.04) : time.between(0.0001, 0.002);
    line.free = std::max(line.free, time.in(delay));
    if (home_->separates(id, peer)) line.free = std::max(line.free, home_->healed);
    return line.free;
  }

  void lose(process_id peer, instant time, bool is_dead) {
    when(time, [=, this] { feed([&](protocol& state) { state.on_lost(peer, "lost", is_dead); }); });
  }

  void reset(process_id peer, link& line) {
    auto* other = home_->machines.at(peer);
    other->when(arrival(peer, line), [this, other, epoch = ++line.epoch] {
      if (alive && other->links_[id].epoch >= epoch) return;
      other->links_[id].epoch = epoch;
      other->feed([&](protocol& state) { state.on_lost(id, "closed", true); });
    });
  }

  void disconnect(process_id peer) override { reset(peer, links_[peer]); }

  void send(const endpoint& to, const message& content) override {
    auto* peer = home_->machines.at(to.id);
    auto& line = links_[to.id];
    if (home_->separates(id, to.id) && home_->reports_unreachable) {
      reset(to.id, line);
      return lose(to.id, home_->time.in(0.001), home_->planted == bug::unreachable_taken_for_dead);
    }
    const auto due = arrival(to.id, line);
    if (!peer->alive) return lose(to.id, due, true);
    peer->links_[id];
    // What is still under way at a crash is lost, so some peers get a verdict and some do not.
    peer->when(due, [=, this, epoch = line.epoch, sent = as_sent(content)] {
      if ((!alive && due >= died_at_) || peer->links_[id].epoch != epoch) return;
      if (!std::holds_alternative<heartbeat>(sent)) {
        home_->trace(peer->id, [&] {
          return fmt::format("from {}, message {} {}", id, sent.index(),
                             std::visit([](const auto& each) { return write_json(each); }, sent));
        });
      }
      peer->feed([&](protocol& state) { state.on_message(id, sent); });
    });
  }

  message as_sent(message content) const {
    if (auto* answer = std::get_if<view_update>(&content)) {
      if (home_->planted == bug::settlements_dropped) answer->settlement.reset();
    } else if (const auto* call = std::get_if<rejoin_request>(&content);
               call && !call->from_claimant) {
      home_->result.meet(danger::deep_tree);
    }
    return content;
  }

  void ask(std::function<input()> question) {
    auto& time = home_->time;
    if (time.now() < home_->store_back) home_->result.meet(danger::store_stalls);
    store_free_ = std::max({store_free_, time.in(time.between(0.0005, 0.008)), home_->store_back});
    questions_.push_back(std::move(question));
    when(store_free_, [this] { serve_next_question(); });
  }

  void take_survey(const survey_request& asker) override {
    ask([this, asker]() -> input {
      return [run = records_.take_survey(asker)](protocol& state) { state.on_survey(run); };
    });
  }

  void try_claim(const claim& mine) override {
    claimed_at_ = home_->time.now();
    ask([this, mine]() -> input {
      home_->trace(id, [&] { return fmt::format("claims {}", mine.generation); });
      home_->newest_claim = std::max(home_->newest_claim, mine.generation);
      return [number = mine.generation, previous = records_.try_claim(mine)](protocol& state) {
        state.on_claimed(number, previous);
      };
    });
  }

  void try_seal(const member_list& all) override {
    const auto is_new = [&](const member_entry& each) { return each.since == all.generation; };
    const bool is_cold = std::ranges::all_of(all.members, is_new);
    const bool has_waited = home_->time.now() - claimed_at_ >= home_->shape.join_timeout;
    home_->result.require(!is_cold || has_waited || all.size() == home_->shape.ranks,
                          "a job without survivors did not wait for its ranks");
    ask([this, all]() -> input {
      const bool won = records_.try_seal(all);
      if (won) home_->sealed[all.generation] = all;
      const bool is_cut_off = home_->time.now() < home_->healed && home_->cut_off.contains(id);
      home_->result.require(!won || !is_cut_off || !home_->minority_must_lose || home_->completed,
                            "a rank that was cut off evicted the rest");
      return [number = all.generation, won](protocol& state) { state.on_sealed(number, won); };
    });
  }

  void record_finish(std::int64_t generation) override {
    ask([this, generation]() -> input {
      records_.record_finish(generation);
      return &protocol::on_finish_recorded;
    });
  }

  void beat(const beat_record& sign) override {
    if (questions_.size() > 1) return;
    ask([this, sign]() -> input {
      try {
        records_.beat(sign);
      } catch (const stint::storage_error&) {  // NOLINT(bugprone-empty-catch): as in the agent.
      }
      return nullptr;
    });
  }

  universe* home_;
  protocol protocol_;
  generation_records records_;
  instant next_tick_ = instant::max();
  instant died_at_;
  instant claimed_at_;
  std::deque<std::function<void()>> backlog_;
  std::map<process_id, link> links_;
  std::deque<std::function<input()>> questions_;
  bool is_asking_ = false;
  instant store_free_;
};

}  // namespace simulation
