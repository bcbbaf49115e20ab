#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/elastic/detail/groups/axis_rings.hpp>
#include <stint/elastic/detail/membership/rank_request.hpp>
#include <stint/elastic/detail/roles.hpp>
#include <stint/topology/slot.hpp>

namespace stint::detail {

/// Changes a placement so that it meets the processes' requests, by letting slots exchange their
/// ranks. No exchange takes a confined run out of its NVLink domain, and a request that no exchange
/// can meet is passed over.
class rank_exchange {
 public:
  /// `requests` has one for each slot. A job of fixed size `keeps_survivors` in their ranks, since
  /// its program may rely on that, unless the job cannot go on over a link, or a restarted process
  /// needs another rank to tell a fault of its hardware from one of the program.
  rank_exchange(const std::vector<topology::slot>& slots, const std::vector<rank_request>& requests,
                const topology::request& world, topology::placement placed, bool keeps_survivors)
      : slots_{&slots},
        requests_{&requests},
        placed_{std::move(placed)},
        mesh_{0, world.ranks, world.axes, world.overlays},
        confined_{world.confined},
        keeps_survivors_{keeps_survivors} {
    for (const auto& each : world.axes) {
      if (divides_model(mesh_, each.name) || mesh_.along(each.name).count < 2) continue;
      stride_ = mesh_.stride_of(each.name);
      span_ = stride_ * mesh_.along(each.name).count;
    }
    for (const auto& each : requests) {
      if (each.other_than) given_up_.insert(*each.other_than);
    }
    for (int rank = 0; rank < mesh_.size(); ++rank) {
      if (request_at(rank).other_than != rank || give_to_spare(rank)) continue;
      keeps_survivors_ = keeps_survivors && !request_at(rank).was_wrong;
      move_along_data_axis(rank);
    }
    keeps_survivors_ = keeps_survivors;
    find_bad_links();
    for (const auto& each : bad_links_) {
      if (crossings(each) > 0 && !separate(each, each.second)) separate(each, each.first);
    }
  }

  const topology::placement& placed() const { return placed_; }

  /// Whether two hosts with a bad link between them both have ranks.
  bool has_bad_links() const { return !bad_links_.empty(); }

 private:
  using host_pair = std::pair<std::string, std::string>;

  std::size_t slot_of(int rank) const { return std::size_t(placed_.ranks[std::size_t(rank)]); }
  const topology::slot& slot_at(int rank) const { return (*slots_)[slot_of(rank)]; }
  const rank_request& request_at(int rank) const { return (*requests_)[slot_of(rank)]; }

  bool share_domain(int one, int other) const {
    const auto& domain = slot_at(one).where.nvlink_domain;
    return slot_at(one).host == slot_at(other).host ||
           (!domain.empty() && domain == slot_at(other).where.nvlink_domain);
  }

  /// Whether the slot that has just got this rank may keep it.
  bool is_allowed(int rank) const {
    const int first = rank - rank % confined_;
    for (int other = first; other < first + confined_; ++other) {
      if (!share_domain(rank, other)) return false;
    }
    if (keeps_survivors_ && slot_at(rank).previous_rank.value_or(rank) != rank) return false;
    return request_at(rank).other_than != rank;
  }

  /// Exchanges the slots of two lists of ranks, pair by pair, if that is allowed and `helps`.
  bool try_exchange(const std::vector<int>& these, const std::vector<int>& those,
                    const std::function<bool()>& helps) {
    const auto exchange = [&] {
      for (std::size_t i = 0; i < these.size(); ++i)
        std::swap(placed_.ranks[std::size_t(these[i])], placed_.ranks[std::size_t(those[i])]);
    };
    const auto allowed = [this](int rank) { return is_allowed(rank); };
    exchange();
    if (std::ranges::all_of(these, allowed) && std::ranges::all_of(those, allowed) && helps())
      return true;
    exchange();
    return false;
  }

  /// Only a newcomer does so. A survivor holds state, and has to show how it does at other work.
  bool give_to_spare(int rank) {
    if (slot_at(rank).previous_rank) return false;
    for (int& spare : placed_.spares) {
      std::swap(placed_.ranks[std::size_t(rank)], spare);
      if (is_allowed(rank)) return true;
      std::swap(placed_.ranks[std::size_t(rank)], spare);
    }
    return false;
  }

  /// The rank's inner groups move as a whole, so they stay as close together as they were, and each
  /// slot keeps its part of the model. The best partner is on another host nearby, and neither
  /// it nor its rank has a part in another request.
  void move_along_data_axis(int rank) {
    const int first = rank - rank % span_;
    std::vector<std::tuple<bool, bool, bool, int, int, int>> partners;
    for (const int length : {stride_, std::lcm(stride_, confined_)}) {
      if (span_ % length != 0) continue;
      for (int other = first + rank % length; other < first + span_; other += length) {
        if (other == rank) continue;
        partners.emplace_back(request_at(other).other_than || given_up_.contains(other),
                              slot_at(other).host == slot_at(rank).host,
                              slot_at(other).where != slot_at(rank).where, length,
                              std::abs(other - rank), other);
      }
    }
    std::ranges::sort(partners);
    for (const auto& each : partners) {
      const int length = std::get<3>(each);
      if (try_exchange(run_of(rank, length), run_of(std::get<5>(each), length),
                       [] { return true; })) {
        return;
      }
    }
  }

  static std::vector<int> run_of(int rank, int length) {
    std::vector<int> ranks(static_cast<std::size_t>(length));
    std::iota(ranks.begin(), ranks.end(), rank - rank % length);
    return ranks;
  }

  void find_bad_links() {
    for (int rank = 0; rank < mesh_.size(); ++rank) ranks_on_[slot_at(rank).host].push_back(rank);
    for (std::size_t slot = 0; slot < slots_->size(); ++slot) {
      const auto& host = (*slots_)[slot].host;
      for (const auto& other : (*requests_)[slot].avoided) {
        if (other.host == host || !ranks_on_.contains(host) || !ranks_on_.contains(other.host))
          continue;
        bad_links_.emplace_back(host, other.host);
        keeps_survivors_ = keeps_survivors_ && !other.must_leave;
      }
    }
  }

  /// How often the rings cross that link.
  int crossings(const host_pair& link) const {
    int count = 0;
    for (const int rank : ranks_on_.at(link.first)) {
      for (const int other : rings_.neighbours_of(rank))
        count += slot_at(other).host == link.second ? 1 : 0;
    }
    return count;
  }

  int crossings() const {
    int count = 0;
    for (const auto& each : bad_links_) count += crossings(each);
    return count;
  }

  /// Gives all ranks of `host`, an end of the link, to the nearest host that then has no ring cross
  /// the link.
  bool separate(const host_pair& link, const std::string& host) {
    const auto own = ranks_on_.at(host);
    std::vector<std::tuple<bool, int, std::string>> partners;
    for (const auto& [name, ranks] : ranks_on_) {
      if (name == host || ranks.size() != own.size()) continue;
      partners.emplace_back(slot_at(ranks[0]).where != slot_at(own[0]).where,
                            std::abs(ranks[0] - own[0]), name);
    }
    std::ranges::sort(partners);
    const int before = crossings();
    const auto helps = [&] { return crossings(link) == 0 && crossings() < before; };
    for (const auto& each : partners) {
      auto& theirs = ranks_on_.at(std::get<2>(each));
      ranks_on_.at(host).swap(theirs);
      if (try_exchange(own, ranks_on_.at(host), helps)) return true;
      ranks_on_.at(host).swap(theirs);
    }
    return false;
  }

  const std::vector<topology::slot>* slots_;
  const std::vector<rank_request>* requests_;
  topology::placement placed_;
  mesh mesh_;
  axis_rings rings_{mesh_};
  int confined_;
  bool keeps_survivors_;
  int stride_ = 1;          ///< Of the axis along which ranks hold the same part of the model.
  int span_ = 1;            ///< The consecutive ranks that one group of that axis is spread over.
  std::set<int> given_up_;  ///< The ranks that any process asks to leave.
  std::map<std::string, std::vector<int>> ranks_on_;
  std::vector<host_pair> bad_links_;
};

}  // namespace stint::detail
