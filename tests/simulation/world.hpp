#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "trainer.hpp"

namespace simulation {

/// One schedule: it draws a job's shape and its faults from the seed, and runs the job to its end.
class world : public universe {
 public:
  explicit world(unsigned seed, bug planted_bug = bug::none) : universe{seed, planted_bug} {
    shape.granule = time.one_in(5) ? 2 : 1;
    shape.axes.push_back({"tensor", shape.granule});
    shape.ranks = shape.granule * (shape.granule == 1 ? 1 + time.pick(7) : 1 + time.pick(3));
    shape.min_ranks = time.one_in(4) ? 1 + time.pick(shape.ranks) : 1;
    shape.fan_out = 1 + time.pick(4);
    shape.heartbeat_timeout = seconds{0.6};
    shape.hang_timeout = seconds{2.5};
    shape.join_timeout = seconds{4};
    sharded = time.one_in(3);
    deaths_are_provable = !time.one_in(3);
    hosts_ = 1 + time.pick(4);
    store.next_fault = [this](bool creates) { return draw_store_fault(creates); };
    shape.spares = time.pick(2);
    has_racks = time.one_in(2);
    const bool loses_edge = time.one_in(10) && shape.min_ranks == 1 && shape.fan_out > 1 &&
                            shape.ranks > shape.fan_out + 1 && !has_racks;
    if (loses_edge) hosts_ = shape.ranks + shape.spares;
    // With racks, hosts come with whole groups, so that the mesh fits.
    for (int i = 0; i < shape.ranks + shape.spares; ++i) {
      spawn(i / (has_racks ? shape.granule : 1) % hosts_, time.between(0, 0.05));
    }

    if (loses_edge) {
      plan_dead_edge();
      return;
    }
    if (time.one_in(8) && shape.ranks > 2 && shape.min_ranks == 1) {
      plan_lone_partition();
      return;
    }
    store_is_flaky_ = time.one_in(2);
    for (int i = 1 + time.pick(4); i > 0; --i) {
      time.at(time.in(time.between(0.05, time.one_in(3) ? 2.5 : 0.4)), [this] { inject_fault(); });
    }
  }

  outcome run() && {
    const auto is_busy = [this](const auto& each) {
      return each->alive && !each->is_of_other_job && !(each->hangs && completed);
    };
    while (result.violation.empty() && std::ranges::any_of(trainers_, is_busy)) {
      result.require(time.run_next() && time.elapsed() < 90, "the job stalled");
    }
    result.require(completed, "the job ended without its last step");
    check_member_lists();
    return std::move(result);
  }

 private:
  store_fault draw_store_fault(bool creates) {
    if (!trainers_.empty() && time.one_in(8)) any_of(trainers_)->serve_next_store_call();
    if (!store_is_flaky_ || !time.one_in(creates ? 8 : 60)) return store_fault::none;
    const auto injected = creates ? static_cast<store_fault>(1 + time.pick(3)) : store_fault::fails;
    if (injected == store_fault::reports_a_retry) result.meet(danger::winner_told_it_lost);
    return injected;
  }

  template <class T>
  const T& any_of(const std::vector<T>& all) {
    return all[static_cast<std::size_t>(time.pick(static_cast<int>(all.size())))];
  }

  std::vector<trainer*> living() const {
    std::vector<trainer*> all;
    for (const auto& each : trainers_) {
      if (each->alive && !each->is_of_other_job) all.push_back(each.get());
    }
    return all;
  }

  trainer& spawn(int host, double delay, bool is_of_other_job = false) {
    auto rules = shape;
    if (is_of_other_job) rules.fingerprint["seed"] = "another";
    auto* fresh =
        trainers_.emplace_back(std::make_unique<trainer>(*this, trainers_.size() + 1, host, rules))
            .get();
    machines[fresh->id] = fresh;
    fresh->is_of_other_job = is_of_other_job;
    fresh->replace_me = [this, fresh] { crash(*fresh); };
    time.at(time.in(delay), [fresh] {
      if (fresh->alive) fresh->boot();
    });
    return *fresh;
  }

  void crash(trainer& victim, double downtime = 0.05) {
    if (!victim.alive) return;
    if (victim.is_unsecured()) result.meet(danger::holder_dies_before_copy);
    if (victim.is_half_healed()) result.meet(danger::torn_state);
    victim.die();
    const auto& replacement = spawn(victim.host, time.between(0, downtime));
    if (cut_off.contains(victim.id)) cut_off.insert(replacement.id);
  }

  void freeze(trainer& victim, double duration) {
    victim.frozen = victim.was_frozen = true;
    time.at(time.in(duration), [&victim] { victim.thaw(); });
  }

  void partition(const std::vector<trainer*>& side, double duration) {
    if (time.now() < healed) return;
    cut_off.clear();
    for (const auto* each : side) cut_off.insert(each->id);
    healed = time.in(duration);
    reports_unreachable = time.one_in(3);
    time.at(healed, [this, before = newest_claim, processes = living().size()] {
      if (newest_claim > before + 1) result.meet(danger::partition);
      result.require(newest_claim - before <= 20 + 4 * std::int64_t(processes),
                     "claims never ended");
    });
  }

  /// With nothing else amiss, the rank that is cut off must be the one to go, and a newcomer beside
  /// it must not take over.
  void plan_lone_partition() {
    longest_step = 0.6;
    time.at(time.in(time.between(0.5, 1)), [this] {
      auto* isolated = any_of(living());
      if (!isolated->has_rank() || sealed.size() != 1) return;
      partition({isolated, &spawn(isolated->host, 0)}, 4);
      minority_must_lose = true;
      result.meet(danger::newcomer_meets_living_job);
    });
  }

  /// With nothing else amiss, the link between a leaf of the tree and its parent dies for good.
  void plan_dead_edge() {
    longest_step = 0.6;
    time.at(time.in(time.between(0.5, 1)), [this] {
      if (sealed.size() != 1 || completed) return;
      const control_tree tree{shape.ranks, shape.fan_out};
      for (const auto& [id, node] : nodes_of(sealed.begin()->second)) {
        if (node == tree.size - 1) cut_off.insert(id);
        if (node == tree.parent_of(tree.size - 1)) cut_from.insert(id);
      }
      healed = time.in(100);
      reports_unreachable = time.one_in(3);
      result.meet(danger::tree_edge_dead);
    });
  }

  /// Only one process asks for another rank, since several could leave each other none.
  void make_request(trainer& victim, const trainer& other) {
    if (other.host != victim.host && time.one_in(2))
      return victim.ask(avoided_host{other.self.host, time.one_in(2)});
    if (!std::exchange(has_move_, true)) victim.ask(std::nullopt);
  }

  void inject_fault() {
    const auto all = living();
    if (all.empty() || completed) return;
    auto* victim = any_of(all);
    const auto coordinator = std::ranges::find_if(all, &trainer::is_coordinator);
    if (coordinator != all.end() && time.one_in(3)) victim = *coordinator;
    if (time.one_in(3)) time.at(time.in(time.between(0, 0.03)), [this] { inject_fault(); });

    std::vector<trainer*> neighbours;
    std::ranges::copy_if(all, std::back_inserter(neighbours),
                         [&](auto* each) { return each->host == victim->host; });
    const int fault = time.pick(17);
    trace(victim->id, [&] { return fmt::format("meets fault {}", fault); });
    switch (fault) {
      case 0:
      case 1:
        return freeze(*victim, time.between(0.05, 2));
      case 2:
        return freeze_all_and_launch_again(all);
      case 3:
        return partition({victim}, time.between(0.1, 3));
      case 4:
        return partition(neighbours, time.between(0.1, 3));
      case 5:
        past.lose_host(victim->host);
        for (auto* each : neighbours) crash(*each, 1);
        return;
      case 6:
        if (all.size() > 1) result.meet(danger::first_process_alone);
        for (auto* each : all) crash(*each, 1);
        return;
      case 7:
        victim->hangs = victim->hangs || victim->has_rank();
        return;
      case 8:
        victim->tears_next_update = true;
        return;
      case 9:
        store_stall_ends = time.in(time.between(0.1, 2.5));
        return;
      case 10:
        victim->must_leave = true;
        return;
      case 15:
      case 16:
        return make_request(*victim, *any_of(all));
      case 11:
        if (!sealed.empty() && time.one_in(2)) return start_other_job();
        [[fallthrough]];
      default:
        crash(*victim);
    }
  }

  /// The old job wakes as a zombie, out of the new one's reach.
  void freeze_all_and_launch_again(const std::vector<trainer*>& all) {
    if (trainers_.size() > 16) return;
    partition(all, 4);
    for (auto* each : all) freeze(*each, 3);
    for (int i = 0; i < shape.ranks; ++i)
      spawn(hosts_ + i / (has_racks ? shape.granule : 1) % 2, 0);
  }

  /// Starts a process with another fingerprint. It could take over a dead job, since only
  /// checkpoints would refuse it, so it is killed before it would stop waiting for the living one.
  void start_other_job() {
    if (deaths_are_provable) return;
    auto& outsider = spawn(0, 0, true);
    time.at(time.in(1.5), [&outsider] { outsider.die(); });
  }

  void check_member_lists() {
    result.require(cut_from.empty() || sealed.size() <= 5,
                   "two members lost each other again and again");
    for (std::int64_t before = 0; const auto& [generation, all] : sealed) {
      const bool follows = predecessors.at(generation) >= std::exchange(before, generation);
      result.require(follows, "two generations had one predecessor");
      result.require(all.size() >= shape.min_ranks && all.size() % shape.granule == 0,
                     "an illegal world size");
      for (int rank = 0; has_racks && rank < all.size(); ++rank) {
        const auto& first = all.at(rank / shape.granule * shape.granule).who;
        result.require(all.at(rank).who.where == first.where, "a tensor group left its rack");
      }
    }
  }

  std::vector<std::unique_ptr<trainer>> trainers_;
  int hosts_ = 1;
  bool store_is_flaky_ = false;
  bool has_move_ = false;
};

}  // namespace simulation
