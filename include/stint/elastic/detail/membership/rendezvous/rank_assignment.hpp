#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/job_shape.hpp>
#include <stint/elastic/detail/membership/messages.hpp>
#include <stint/elastic/detail/membership/rendezvous/rank_exchange.hpp>
#include <stint/topology/placement.hpp>

namespace stint::detail {

inline topology::slot slot_of(const process& who) { return {who.host, who.where, who.local_rank}; }

/// Chooses, for a candidate, the size of the next generation and who gets which rank. It turns the
/// processes that have joined into a request for `topology::place`, without the hosts that others
/// avoid, and has a `rank_exchange` grant the rest of what the processes have asked for.
class rank_assignment {
 public:
  /// The first process of `present` becomes the coordinator, unless it is left without a rank.
  rank_assignment(const job_shape& shape, const member_list& previous, std::vector<process> present,
                  std::map<process_id, rank_request> requests = {})
      : shape_{&shape},
        previous_{&previous},
        present_{std::move(present)},
        requests_{std::move(requests)},
        candidate_{present_.empty() ? 0 : present_[0].id()} {
    std::map<process_id, int> ranks;
    for (int rank = 0; rank < previous.size(); ++rank) ranks[previous.at(rank).who.id()] = rank;
    bool has_survivors = false;
    for (const auto& who : present_) {
      auto& slot = slots_.emplace_back(slot_of(who));
      if (shape.placement == rank_order::hostname) slot.where = {};
      if (const auto found = ranks.find(who.id()); found != ranks.end()) {
        slot.previous_rank = found->second;
        has_survivors = true;
      }
    }
    // Confining more than before would move survivors, and confining less would never be undone.
    least_confined_ = has_survivors ? previous.confined : required_confinement();
    leave_out_avoided_hosts();
    has_survivors = std::ranges::any_of(
        slots_, [](const topology::slot& each) { return each.previous_rank.has_value(); });
    request_ = {shape.axes, shape.overlays, fitting(slots_), least_confined_,
                has_survivors ? previous.size() : 0};
    request_.spares = std::min(shape.spares, static_cast<int>(slots_.size()) - size());
    if (!has_survivors && size() > 0 && shape.confine.empty() && follows_nvlink()) {
      request_.confined = topology::confinement(slots_, request_);
    }
  }

  /// The largest legal world that the processes can form, or 0.
  int size() const { return request_.ranks; }

  /// Why `size` is less than the job wants, as text for the user.
  std::string shortfall() const try {
    topology::place(slots_, {shape_->axes, shape_->overlays, shape_->ranks, least_confined_});
    return {};
  } catch (const config_error& problem) {
    return problem.what() + std::string{"; STINT_CONFINE=none lets groups leave NVLink"};
  }

  member_list assign(std::int64_t generation) const {
    auto placed = topology::place(slots_, request_);
    member_list next{
        .generation = generation, .confined = request_.confined, .left_out = left_out_};
    if (!requests_.empty()) {
      std::vector<rank_request> by_slot(present_.size());
      for (std::size_t slot = 0; slot < present_.size(); ++slot) {
        const auto found = requests_.find(present_[slot].id());
        if (found != requests_.end()) by_slot[slot] = found->second;
      }
      const rank_exchange exchange{slots_, by_slot, request_, std::move(placed),
                                   shape_->min_ranks == shape_->ranks};
      placed = exchange.placed();
      next.links.is_any_avoided = exchange.has_bad_links();
    }
    for (const int each : placed.ranks) {
      if (present_[std::size_t(each)].id() == candidate_) next.coordinator = next.size();
      const auto before = slots_[std::size_t(each)].previous_rank;
      next.members.push_back(
          {present_[std::size_t(each)], before ? previous_->at(*before).since : generation});
    }
    for (const int each : placed.spares) next.spares.push_back(present_[std::size_t(each)]);
    next.spares.insert(next.spares.end(), avoided_.begin(), avoided_.end());
    return next;
  }

  /// Whether these spares would make a larger world. Its members fill whole groups, so a spare
  /// counts only with enough others of its own domain.
  static bool could_grow(const job_shape& shape, const membership_view& world,
                         const std::map<process_id, process>& spares) {
    const auto size = static_cast<std::size_t>(world.size);
    if (shape.usable(size + spares.size()) <= world.size) return false;
    std::vector<topology::slot> idle;
    idle.reserve(spares.size());
    for (const auto& [id, spare] : spares) idle.push_back(slot_of(spare));
    return shape.usable(size + std::size_t(topology::capacity(idle, world.confined))) > world.size;
  }

 private:
  int fitting(const std::vector<topology::slot>& slots) const {
    return shape_->usable(std::size_t(topology::capacity(slots, least_confined_)));
  }

  /// The spares go first to replace the hosts that must leave.
  void leave_out_avoided_hosts() {
    for (const bool must_leave : {true, false}) {
      for (const auto& [id, request] : requests_) {
        for (const auto& other : request.avoided) {
          if (other.must_leave == must_leave && std::ranges::count(present_, id, &process::id) > 0)
            leave_out(other);
        }
      }
    }
  }

  /// It does nothing if the world would be too small. A new run must have all its ranks.
  void leave_out(const avoided_host& other) {
    const auto is_there = [&](const auto& each) { return each.host == other.host; };
    auto rest = slots_;
    std::erase_if(rest, is_there);
    const int fewest = previous_->size() > 0 ? shape_->min_ranks : shape_->ranks;
    if (rest.empty() || fitting(rest) < (other.must_leave ? fewest : fitting(slots_))) return;
    slots_ = std::move(rest);
    std::ranges::copy_if(present_, std::back_inserter(avoided_), is_there);
    std::erase_if(present_, is_there);
    if (other.must_leave && std::ranges::count(left_out_, other.host) == 0)
      left_out_.push_back(other.host);
  }

  bool follows_nvlink() const {
    return shape_->placement == rank_order::topology &&
           std::ranges::any_of(present_, &process::has_nvlink);
  }

  int required_confinement() const {
    if (shape_->placement == rank_order::hostname) return 1;
    if (shape_->confine.empty() && !follows_nvlink()) return 1;
    return topology::least_confinement({shape_->axes, shape_->overlays}, shape_->confine);
  }

  const job_shape* shape_;
  const member_list* previous_;
  std::vector<process> present_;
  std::map<process_id, rank_request> requests_;
  process_id candidate_;
  std::vector<topology::slot> slots_;  ///< Of `present_`.
  std::vector<process> avoided_;       ///< Taken out of `present_`, to be spares.
  std::vector<std::string> left_out_;
  int least_confined_ = 1;
  topology::request request_;
};

}  // namespace stint::detail
