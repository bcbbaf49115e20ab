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
  bool is_stranger = false;
  bool hangs = false;
  bool was_frozen = false;
  bool tears_next_update = false;

  bool has_rank() const { return place_.generation > ended_; }
  bool is_coordinator() const { return has_rank() && place_.is_coordinator(); }
  bool is_unsecured() const { return unsecured_ > 0; }
  bool is_half_healed() const { return stage_ == stage::healing && !held_; }

 private:
  enum class stage : std::uint8_t { joining, offering, healing, stepping, finishing };

  void seated(const local_view& place) override {
    home().result.require(!is_stranger, "another job's process got a rank");
    home().result.require(std::ssize(place.children) <= home().shape.fan_out, "too many children");
    place_ = place;
    if (stage_ == stage::joining) join();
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
    impl_ = place_;
    if (held_ && confirmed_in_ < impl_.self.since) {
      if (home().past.is_abandoned(*held_)) home().result.meet(danger::frozen_coordinator_wakes);
      if (home().planted != bug::zombies_trusted) held_.reset();
    }
    vote(round_kind::exchange);
  }

  void vote(round_kind kind) {
    later(home().time.between(0.001, kind == round_kind::step ? home().longest_step : 0.003),
          [this, kind] {
            if (hangs) return watch(false);
            auto mine = vote_set::of(impl_.rank(), held_ ? checkpoint_name(*held_) : "");
            mine.busy = unsecured_ > 0;
            ++votes_;
            watch(true);
            feed([&](protocol& state) { state.vote(impl_.generation, kind, mine); });
          });
  }

  void watch(bool is_waiting) {
    const double limit = home().shape.hang_timeout.count() * (is_waiting ? 1 : 2);
    later(limit, [this, vote = votes_, generation = impl_.generation] {
      if (vote != votes_) return;
      feed([&](protocol& state) { state.abandon(generation, fault_kind::stalled, "timed out"); });
    });
  }

  void settled(const std::optional<vote_set>& votes) override {
    ++votes_;
    if (!votes) return join();
    if (stage_ == stage::finishing) {
      home().completed = true;
      return;
    }
    if (stage_ == stage::offering) {
      choose(*votes);
    } else if (stage_ == stage::healing) {
      held_ = secured_ = pending_ = start_;
    } else {
      step(*votes);
    }
    if (held_ && stage_ != stage::offering) confirmed_in_ = impl_.generation;
    if (impl_.generation <= ended_ || (stage_ == stage::stepping && !held_)) return leave();
    if (stage_ == stage::offering) {
      stage_ = stage::healing;
      return vote(round_kind::exchange);
    }
    stage_ = held_->step < home().steps ? stage::stepping : stage::finishing;
    vote(stage_ == stage::stepping ? round_kind::step : round_kind::finish);
  }

  void leave() {
    later(0, [this, generation = impl_.generation] {
      feed([&](protocol& state) {
        state.mark_responsive(generation);
        state.abandon(generation, fault_kind::reported, "it left");
      });
      join();
    });
  }

  void choose(const vote_set& offers) {
    auto states = offers.distinct();
    const bool all_hold = std::erase(states, "") == 0;
    // Survivors that differ mean that a step was applied by some of them only.
    home().result.require(states.size() <= 1, "survivors hold different steps");
    auto live = states.empty() ? std::nullopt : version_named(states.back());
    if (home().sharded && !all_hold) live.reset();
    std::set<int> hosts;
    for (const auto& each : members()) hosts.insert(std::stoi(each.host));
    start_ = home().past.start_of(impl_.generation, live, hosts);
    if (held_ != start_) held_.reset();
  }

  void step(const vote_set& votes) {
    home().result.require(votes.answers.size() == 1, "a step mixed different states");
    if (impl_.generation <= ended_ && was_faulty_) home().result.meet(danger::vote_cut_short);
    const version before = *held_;
    held_ = {impl_.generation, before.step + 1};
    home().past.apply(before, *held_);
    if (std::exchange(tears_next_update, false)) {
      home().result.meet(danger::torn_state);
      return held_.reset();
    }
    if (home().sharded && !votes.busy) take_snapshot();
    if (held_->step % 2 != 0) return;
    later(home().time.between(0, home().longest_write),
          [this, at = *held_, ranks = impl_.size] { home().past.hand_in(at, ranks); });
  }

  void take_snapshot() {
    secured_ = std::exchange(pending_, *held_);
    const auto all = members();
    const auto keepers = choose_keepers(all);
    const auto copy_to = [&](process_id writer, double delay) {
      ++unsecured_;
      const history::share copy{*held_, impl_.rank(), impl_.size, writer};
      later(delay, [this, copy, secured = secured_] {
        --unsecured_;
        const auto* keeper = home().machines.at(copy.writer);
        if (keeper->alive && !home().separates(id, keeper->id))
          home().past.put(keeper->host, copy, secured);
      });
    };
    copy_to(id, home().time.between(0, 0.005));
    if (keepers.empty()) return;
    copy_to(all[std::size_t(keepers[std::size_t(impl_.rank())])].id(),
            home().time.between(0.005, 0.03));
  }

  std::vector<process> members() const {
    std::vector<process> all;
    for (const auto& each : home().sealed.at(impl_.generation).members) all.push_back(each.who);
    return all;
  }

  void finished() override {
    later(0, [this] { die(); });
  }

  void failed(const std::exception_ptr& /*why*/) override {
    home().result.require(is_stranger, "a process gave up");
    home().result.meet(danger::another_job);
    finished();
  }

  void must_restart(const std::string& /*why*/) override {
    home().result.require(hangs || was_frozen, "a healthy process was evicted as hung");
    home().result.meet(danger::hung_thread);
    later(0, [this] { replace_me(); });
  }

  void excused(bool /*anybody*/) override {}
  void must_save(const save_request& /*order*/) override {}
  void report(stint::event /*news*/) override {}

  local_view place_;  ///< The newest, as the protocol sees it.
  local_view impl_;   ///< The one that the thread is in.
  std::int64_t ended_ = 0;
  bool was_faulty_ = false;
  stage stage_ = stage::joining;
  std::int64_t votes_ = 0;

  std::optional<version> held_;
  std::int64_t confirmed_in_ = 0;
  version start_;
  version secured_;
  version pending_;
  int unsecured_ = 0;
};

}  // namespace simulation
