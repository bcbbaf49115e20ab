#pragma once

#include <string>
#include <vector>

#include <stint/topology/detail/placement/mesh_fit.hpp>
#include <stint/topology/detail/placement/replica_layout.hpp>
#include <stint/topology/detail/placement/survivor_choice.hpp>
#include <stint/topology/detail/placement/vacancy_filling.hpp>

namespace stint::detail {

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
