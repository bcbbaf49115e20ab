#pragma once

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <vector>

#include <stint/topology/detail/placement/mesh_fit.hpp>
#include <stint/topology/detail/placement/slot_tree.hpp>
#include <stint/topology/detail/placement/surviving_replicas.hpp>

// Places a job of which some slots had ranks before: keeps the survivors, then fills the vacancies.
namespace stint::detail {

/// The slot of each rank of the next world, while it is being filled. A confined run is bound to
/// the domain of its first slot, and a domain takes no more runs than it can fill.
class rank_table {
 public:
  rank_table(const slot_tree& tree, int size, int confined)
      : tree_{tree},
        positions_(size, -1),
        domains_(size / confined, -1),
        runs_(tree.node_count()),
        confined_{confined} {}

  const std::vector<int>& positions() const { return positions_; }
  /// The position that has this rank, or -1.
  int position_of(int rank) const {
    return rank >= 0 && rank < count_of(positions_) ? positions_[rank] : -1;
  }
  /// The domain to which this rank's run is bound, as a node, or -1.
  int domain_for(int rank) const { return domains_[rank / confined_]; }

  bool admits(int rank, int position) const {
    const int domain = tree_.domain_at(position);
    if (domain_for(rank) >= 0) return domain_for(rank) == domain;
    return runs_[domain] < tree_.at(domain).size() / confined_;
  }

  void assign(int rank, int position) {
    positions_[rank] = position;
    if (domain_for(rank) < 0) ++runs_[domains_[rank / confined_] = tree_.domain_at(position)];
  }

 private:
  const slot_tree& tree_;
  std::vector<int> positions_;
  std::vector<int> domains_;  ///< By run.
  std::vector<int> runs_;     ///< By domain.
  int confined_;
};

/// The slots that wait for a rank. A vacancy takes the slot nearest to its group, from a host that
/// can fill the vacancies beside it too, and on the rail of its peers.
class candidate_pool {
 public:
  /// `group` is the size of the innermost axis. Among equals, the earlier of `positions` wins.
  candidate_pool(const slot_tree& tree, const std::vector<int>& positions, int group)
      : tree_{tree}, turns_(tree.size()), on_host_(tree.node_count()), group_{group} {
    for (int turn = 0; const int each : positions) {
      waiting_.insert(each);
      turns_[each] = turn++;
      most_on_a_host_ = std::max(most_on_a_host_, ++on_host_[tree.host_at(each)]);
    }
  }

  bool holds(int position) const { return waiting_.contains(position); }

  /// Fills `rank` if it is vacant. With `places`, by position, only slots that had `place` qualify.
  void fill(rank_table& table, int rank, const std::vector<int>& places = {}, int place = 0) {
    if (waiting_.empty() || table.position_of(rank) >= 0) return;
    const auto wanted = preference_for(table, rank);
    std::array<int, 6> best{2};
    for (int node = wanted.near; node >= 0 && best[0] > 0; node = tree_.at(node).parent) {
      auto at = waiting_.lower_bound(tree_.at(node).first);
      for (int seen = 0; at != waiting_.end() && *at < tree_.at(node).last && seen < shortlist;
           ++at) {
        if ((!places.empty() && places[*at] != place) || !table.admits(rank, *at)) continue;
        best = std::min(best, rate(*at, tree_.at(node).level, wanted));
        ++seen;
      }
      if (node == table.domain_for(rank)) break;
    }
    if (best[0] == 2) return;
    last_ = best.back();
    waiting_.erase(last_);
    --on_host_[tree_.host_at(last_)];
    table.assign(rank, last_);
  }

 private:
  /// Bounds the search at each node, so that filling a whole world takes linear time.
  static constexpr int shortlist = 72;

  struct preference {
    int near = slot_tree::root;
    int group_host = -1;  ///< The host of the nearest rank of its group.
    int vacancies = 1;    ///< The vacancies in a row that one host should fill.
    int peer = -1;        ///< The position of the same rank in a group beside its own.
  };

  preference preference_for(const rank_table& table, int rank) const {
    preference wanted;
    const int start = rank - rank % group_;
    int anchor = -1;
    for (int step = 1; anchor < 0 && step < std::min(group_, shortlist); ++step) {
      if (rank - step >= start) anchor = table.position_of(rank - step);
      if (anchor < 0 && rank + step < start + group_) anchor = table.position_of(rank + step);
    }
    if (anchor >= 0) wanted.group_host = tree_.host_at(anchor);
    for (const int each :
         {table.position_of(start - 1), table.position_of(start + group_), last_}) {
      if (anchor < 0) anchor = each;
    }
    if (anchor >= 0) wanted.near = tree_.host_at(anchor);
    const int domain = table.domain_for(rank);
    if (domain >= 0 && (anchor < 0 || tree_.domain_at(anchor) != domain)) wanted.near = domain;

    const int end = std::min(start + group_, rank + most_on_a_host_);
    while (rank + wanted.vacancies < end && table.position_of(rank + wanted.vacancies) < 0)
      ++wanted.vacancies;
    if (group_ > 1)
      wanted.peer =
          table.position_of(table.position_of(rank - group_) < 0 ? rank + group_ : rank - group_);
    return wanted;
  }

  /// Scores a slot, and less is better. The first entry is 0 if there is no need to look further.
  std::array<int, 6> rate(int position, int level, const preference& wanted) const {
    const int host = tree_.host_at(position);
    const int left_over = on_host_[host] - wanted.vacancies;
    const bool is_short = left_over < 0 && host != wanted.group_host;
    const bool is_off_rail = wanted.peer >= 0 && tree_.host_at(wanted.peer) != host &&
                             tree_.slot_at(wanted.peer).index != tree_.slot_at(position).index;
    return {is_short ? 1 : 0, level,   is_short ? -left_over : left_over, is_off_rail ? 1 : 0,
            turns_[position], position};
  }

  const slot_tree& tree_;
  std::set<int> waiting_;
  std::vector<int> turns_;    ///< By position.
  std::vector<int> on_host_;  ///< Those waiting, by node.
  int most_on_a_host_ = 0;
  int group_;
  int last_ = -1;
};

/// Assigns ranks after a change of membership, so that as few as possible move.
///
/// The replicas with the most survivors stay whole, and keep their numbers where those still exist.
/// A vacancy goes to a survivor that had the same coordinates on the fixed axes, then to any
/// survivor, then to a newcomer.
class reassignment {
 public:
  /// The result is in positions of the tree.
  static topology::placement place(const slot_tree& tree, const topology::request& wanted,
                                   int size) {
    reassignment next{tree, wanted, size};
    const auto displaced = next.keep_survivors();
    std::vector<int> newcomers;
    for (int each = 0; each < tree.size(); ++each) {
      if (!tree.slot_at(each).previous_rank) newcomers.push_back(each);
    }

    int group = 1;
    for (const int span : inner_spans(wanted.axes)) group = group > 1 ? group : span;
    if (group == 1) group = wanted.confined;
    candidate_pool survivors{tree, displaced, group};
    candidate_pool others{tree, newcomers, group};
    next.fill_vacancies(survivors, next.places_);
    next.fill_vacancies(survivors);
    next.fill_vacancies(others);

    topology::placement placed{next.table_.positions()};
    for (const int each : displaced) {
      if (survivors.holds(each)) placed.spares.push_back(each);
    }
    for (const int each : newcomers) {
      if (others.holds(each)) placed.spares.push_back(each);
    }
    return placed;
  }

 private:
  reassignment(const slot_tree& tree, const topology::request& wanted, int size)
      : tree_{tree},
        layout_{wanted, size},
        table_{tree, size, wanted.confined},
        members_(layout_.previous_replicas()),
        places_(tree.size(), -1),
        confined_{wanted.confined} {
    std::vector<int> claims(wanted.previous_size);
    for (int each = 0; each < tree.size(); ++each) {
      const auto& rank = tree.slot_at(each).previous_rank;
      if (!rank) continue;
      const auto [replica, place] = layout_.previous_coordinate(*rank);
      if (++claims[*rank] > 1) {
        throw config_error{"two slots had rank " + std::to_string(*rank) + "; give each its own"};
      }
      members_[replica].push_back(each);
      places_[each] = place;
    }
  }

  /// Groups the survivors by confined run and domain. `run_of` gets each position's group.
  std::vector<survivor_choice::surviving_run> surviving_runs(std::vector<int>& run_of) const {
    std::vector<survivor_choice::surviving_run> found;
    std::vector<int> latest(layout_.replica_size() / confined_, -1);
    for (int replica = 0; replica < count_of(members_); ++replica) {
      for (const int each : members_[replica]) {
        if (places_[each] < 0) continue;
        const int run = places_[each] / confined_;
        int& number = latest[run];
        if (number < 0 || found[number].replica != replica ||
            found[number].domain != tree_.domain_at(each)) {
          number = count_of(found);
          found.push_back({replica, run, tree_.domain_at(each)});
        }
        ++found[run_of[each] = number].survivors;
      }
    }
    return found;
  }

  /// Assigns the survivors that can stay. Returns the others, from the fullest replicas first.
  std::vector<int> keep_survivors() {
    std::vector<int> run_of(tree_.size(), -1);
    const auto all = surviving_runs(run_of);
    const survivor_choice choice{tree_, layout_, all, confined_};
    std::vector<int> stays(all.size());
    for (const int each : choice.granted()) stays[each] = 1;

    std::vector<int> numbers(members_.size());
    for (int replica = 0, vacated = -1; replica < count_of(members_); ++replica) {
      numbers[replica] = replica;
      if (replica < layout_.replicas() || !choice.is_kept(replica)) continue;
      for (++vacated; choice.is_kept(vacated);) ++vacated;
      numbers[replica] = vacated;
    }
    std::vector<int> displaced;
    for (const int replica : choice.ranking()) {
      for (const int each : members_[replica]) {
        if (run_of[each] < 0 || stays[run_of[each]] == 0)
          displaced.push_back(each);
        else
          table_.assign(layout_.rank_of({numbers[replica], places_[each]}), each);
      }
    }
    return displaced;
  }

  void fill_vacancies(candidate_pool& pool, const std::vector<int>& places = {}) {
    for (int replica = 0; replica < layout_.replicas(); ++replica) {
      for (int place = 0; place < layout_.replica_size(); ++place) {
        pool.fill(table_, layout_.rank_of({replica, place}), places, place);
      }
    }
  }

  const slot_tree& tree_;
  replica_layout layout_;
  rank_table table_;
  std::vector<std::vector<int>> members_;  ///< The survivors of each previous replica, in order.
  std::vector<int> places_;                ///< By position: the previous place in a replica.
  int confined_;
};

}  // namespace stint::detail
