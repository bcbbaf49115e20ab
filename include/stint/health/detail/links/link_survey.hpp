#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/elastic/detail/groups/axis_rings.hpp>
#include <stint/elastic/detail/membership/member_list.hpp>
#include <stint/health/detail/checks/path_rates.hpp>

namespace stint::detail {

/// A path that is to be avoided, or a host all of whose paths are.
struct bad_link {
  int suspect = 0;  ///< The host that the job should do without.
  int peer = 0;     ///< The other end, or one of them.
  measured_path path{};
  double usual_rate = 0;
  int shared_by = 0;  ///< If the suspect is to blame, its number of paths. Otherwise 0.

  bool is_dead() const { return !path.failure.empty(); }
};

/// The coordinator's side of a probe of the links: which paths between hosts to measure, and what
/// the measurements mean. Hosts are numbered in the order of their lowest ranks, which measure for
/// them.
class link_survey {
 public:
  /// Each host has a path to those that it meets in a ring, and to the next few. Each further
  /// `attempt`, counted from 0, takes many of the hosts beyond those instead.
  link_survey(const std::vector<process>& members, const mesh& ranks, int attempt, double factor)
      : factor_{factor} {
    std::map<std::string, int> numbers;
    std::vector<int> host_of;
    for (const auto& each : members) {
      const auto [known, is_new] = numbers.emplace(each.host, hosts());
      if (is_new) hosts_.push_back({each.host, each.where, static_cast<int>(host_of.size())});
      host_of.push_back(known->second);
    }
    const axis_rings rings{ranks};
    for (int rank = 0; const int from : host_of) {
      for (const int other : rings.neighbours_of(rank++)) add(from, host_of.at(std::size_t(other)));
    }
    const int furthest = hosts() / 2;
    const bool goes_further = attempt > 0 && furthest > nearest;
    const int count = goes_further ? std::min(further, furthest) : std::min(nearest, furthest);
    const int skipped = goes_further ? nearest + (attempt - 1) * further : 0;
    for (int from = 0; from < hosts(); ++from) {
      for (int i = 0; i < count; ++i) add(from, (from + 1 + (skipped + i) % furthest) % hosts());
    }
  }

  int hosts() const { return static_cast<int>(hosts_.size()); }
  const std::string& name_of(int number) const { return at(number).name; }
  int first_rank_of(int number) const { return at(number).first_rank; }

  /// `low` is the end that measures.
  const std::vector<measured_path>& paths() const { return paths_; }

  /// Those that have no rate yet, or a bad one. They are indices of `paths`.
  std::vector<std::size_t> doubtful() const {
    const path_rates rates{paths_, factor_};
    std::vector<std::size_t> found;
    for (std::size_t i = 0; i < paths_.size(); ++i) {
      if (rates.is_bad(paths_[i])) found.push_back(i);
    }
    return found;
  }

  /// A path is as good as its best measurement. A rate of 0 means that there was no answer.
  void record(std::size_t index, double rate) {
    auto& path = paths_.at(index);
    path.rate = std::max(path.rate, rate);
    if (path.rate > 0) path.failure.clear();
  }

  /// The hosts to do without, so that no dead path is left and no slow one that stands alone. Slow
  /// paths that share hosts, none of which is to blame, are the network's, and are passed over.
  /// Among equals, the host called `keep` is no suspect.
  std::vector<bad_link> bad_links(const std::string& keep) const {
    const path_rates rates{paths_, factor_};
    if (!rates.is_any_good()) return {};
    const auto guilt = [&](int end) {
      return std::tuple{rates.is_at_fault(end), rates.bad_paths_of(end), name_of(end) != keep,
                        name_of(end)};
    };
    std::vector<bad_link> all;
    for (const auto index : doubtful()) {
      const auto& path = paths_[index];
      const int suspect = guilt(path.low) > guilt(path.high) ? path.low : path.high;
      all.push_back({suspect, path.other_end(suspect), path, rates.usual_rate(path),
                     rates.is_at_fault(suspect) ? rates.bad_paths_of(suspect) : 0});
    }
    std::ranges::sort(all, std::greater{}, [&](const bad_link& each) {
      return std::tuple{each.is_dead(), guilt(each.suspect), -each.peer};
    });
    return first_for_each_host(all);
  }

 private:
  static constexpr int nearest = 8;
  static constexpr int further = 128;  ///< Each takes a descriptor at both ends.

  struct host_entry {
    std::string name;
    topology::location where;
    int first_rank;
  };

  const host_entry& at(int number) const { return hosts_.at(static_cast<std::size_t>(number)); }

  /// 1 within an NVLink domain, and otherwise more for each tier of switches that is climbed.
  int distance(int one, int other) const {
    const auto& [domain, switches] = at(one).where;
    const auto& theirs = at(other).where;
    if (!domain.empty() && domain == theirs.nvlink_domain) return 1;
    const auto shared = std::ranges::mismatch(switches, theirs.switches).in1 - switches.begin();
    return 2 +
           static_cast<int>(std::max(std::ssize(switches), std::ssize(theirs.switches)) - shared);
  }

  void add(int from, int to) {
    if (from == to || !known_.emplace(std::min(from, to), std::max(from, to)).second) return;
    // The hosts share the work: each measures towards those that follow it most closely.
    if ((to - from + hosts()) % hosts() > hosts() / 2) std::swap(from, to);
    paths_.push_back({from, to, distance(from, to), 0, "no answer"});
  }

  /// Leaves out the links that an earlier one's suspect is an end of, and the network's.
  static std::vector<bad_link> first_for_each_host(const std::vector<bad_link>& all) {
    std::vector<bad_link> chosen;
    std::set<int> suspects;
    const auto is_left = [&](const bad_link& each) {
      return !suspects.contains(each.suspect) && !suspects.contains(each.peer);
    };
    for (const auto& each : all) {
      if (!is_left(each) || (!each.is_dead() && each.shared_by == 0)) continue;
      chosen.push_back(each);
      suspects.insert(each.suspect);
    }
    std::map<int, int> slow_paths;
    for (const auto& each : all) {
      for (const int end : {each.suspect, each.peer}) slow_paths[end] += is_left(each) ? 1 : 0;
    }
    for (const auto& each : all) {
      if (is_left(each) && slow_paths[each.suspect] == 1 && slow_paths[each.peer] == 1)
        chosen.push_back(each);
    }
    return chosen;
  }

  double factor_;
  std::vector<host_entry> hosts_;
  std::vector<measured_path> paths_;
  std::set<std::pair<int, int>> known_;
};

}  // namespace stint::detail
