#pragma once

#include <optional>
#include <utility>

#include <stint/elastic/detail/membership/protocol_io.hpp>
#include <stint/elastic/detail/membership/rendezvous/join_tracker.hpp>

namespace stint::detail {

/// Finds, for a candidate, the verdict that settles a vote which a fault has cut short. A small
/// verdict comes with each join. A large one is only named there, and is fetched from one survivor
/// if somebody waits for it and the candidate has not seen it.
class verdict_fetch {
 public:
  verdict_fetch(protocol_io& io, endpoint self, seconds timeout)
      : io_{&io}, self_{std::move(self)}, timeout_{timeout} {}

  /// Takes the candidate's own last verdict, or a survivor's reply.
  void add(const verdict& whole) {
    if (whole.is_large) large_ = whole;
    if (round_id::of(whole) == wanted_) asked_ = 0;
  }

  void on_lost(process_id peer) {
    if (peer == asked_) asked_ = 0;
  }

  /// The survivor that was asked and has not replied in time, or 0.
  process_id overdue(instant now) const { return now >= deadline_ ? asked_ : 0; }

  /// Nothing while the verdict is on its way.
  std::optional<settlement> settle(const join_tracker& tracker, instant now) {
    const auto* witness = tracker.witness();
    if (witness == nullptr) return settlement{};
    const auto& named = witness->last_verdict.value();
    if (!named.is_large) return settlement{named};
    auto waiting = tracker.awaiting(round_id::of(named));
    if (waiting.empty()) return settlement{};
    if (large_ && round_id::of(*large_) == round_id::of(named))
      return settlement{large_, std::move(waiting)};
    if (asked_ == 0 || wanted_ != round_id::of(named)) {
      wanted_ = round_id::of(named);
      asked_ = witness->id;
      deadline_ = deadline_after(timeout_, now);
      io_->send(tracker.address_of(asked_), verdict_request{self_});
    }
    return std::nullopt;
  }

 private:
  protocol_io* io_;
  endpoint self_;
  seconds timeout_;
  std::optional<verdict> large_;
  round_id wanted_;
  process_id asked_ = 0;
  instant deadline_;
};

}  // namespace stint::detail
