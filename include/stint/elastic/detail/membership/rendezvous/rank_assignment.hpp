#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/job_shape.hpp>
#include <stint/elastic/detail/membership/messages.hpp>
#include <stint/topology/placement.hpp>

namespace stint::detail {

inline topology::slot slot_of(const process& who) { return {who.host, who.where, who.local_rank}; }

/// Chooses, for a candidate, the size of the next generation and who gets which rank. It turns the
/// processes that have joined into a request for `topology::place`.
class rank_assignment {
 public:
  /// The first process of `present` becomes the coordinator, unless it is left without a rank.
  rank_assignment(const job_shape& shape, const member_list& previous, std::vector<process> present)
      : shape_{&shape}, previous_{&previous}, present_{std::move(present)} {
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
    const int fitting = shape.usable(std::size_t(topology::capacity(slots_, least_confined_)));
    request_ = {shape.axes, shape.overlays, fitting, least_confined_,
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
    const auto placed = topology::place(slots_, request_);
    member_list next{.generation = generation, .confined = request_.confined};
    for (const int each : placed.ranks) {
      if (each == 0) next.coordinator = next.size();
      const auto before = slots_[std::size_t(each)].previous_rank;
      next.members.push_back(
          {present_[std::size_t(each)], before ? previous_->at(*before).since : generation});
    }
    for (const int each : placed.spares) next.spares.push_back(present_[std::size_t(each)]);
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
  std::vector<topology::slot> slots_;
  int least_confined_ = 1;
  topology::request request_;
};

}  // namespace stint::detail
