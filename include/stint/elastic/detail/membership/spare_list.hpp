#pragma once

#include <map>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/failure_detector.hpp>
#include <stint/elastic/detail/membership/protocol_io.hpp>
#include <stint/elastic/detail/membership/rendezvous/rank_assignment.hpp>

namespace stint::detail {

/// The spares that wait at a coordinator. On any other process the list is empty.
class spare_list {
 public:
  spare_list(protocol_io& io, failure_detector& detector) : io_{&io}, detector_{&detector} {}

  /// Tells those of the processes that have no rank in `world` that they are its spares.
  void add(const std::vector<process>& processes, const local_view& world, instant now) {
    for (const auto& each : processes) {
      if (world.has_member(each.id())) continue;
      io_->send(each.control, view_update{static_cast<const membership_view&>(world)});
      (world.leaves_out(each) ? left_out_ : spares_)[each.id()] = each;
      detector_->watch(each.control, now);
    }
  }

  void remove(process_id id) {
    spares_.erase(id);
    left_out_.erase(id);
  }

  std::map<process_id, process> take_all() {
    spares_.merge(std::exchange(left_out_, {}));
    return std::exchange(spares_, {});
  }

  /// Sends the spares a last message, and forgets them.
  void dismiss(const message& content) {
    for (const auto& [id, spare] : take_all()) io_->send(spare.control, content);
  }

  bool could_grow(const job_shape& shape, const membership_view& world) const {
    return rank_assignment::could_grow(shape, world, spares_);
  }

  void count_in(vote_set& votes) const {
    for (const auto& [id, spare] : spares_) votes.count_spare(spare.host);
  }

 private:
  protocol_io* io_;
  failure_detector* detector_;
  std::map<process_id, process> spares_;
  std::map<process_id, process> left_out_;  ///< They wait too, but are of no use to this world.
};

}  // namespace stint::detail
