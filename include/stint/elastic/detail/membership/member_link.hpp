#pragma once

#include <optional>
#include <stop_token>
#include <string>

#include <stint/elastic/control_group.hpp>
#include <stint/elastic/detail/membership/local_view.hpp>

namespace stint::detail {

/// This process's place in one generation.
struct generation_view : local_view {
  /// Requested at a fault, but not when the generation ends in order.
  std::stop_token stop;
};

/// One member's connection to its generation: the control group, and the generation's end. Any
/// thread may call what is not the control group's.
class member_link : public control_group {
 public:
  explicit member_link(const local_view& view)
      : control_group{{view.rank(), view.size}, view.coordinator.rank} {}

  /// Ends the generation for all members, unless it has ended.
  virtual void abandon(fault_kind kind, const std::string& cause) = 0;
  /// Tells the others that a hang is not this rank's.
  virtual void mark_responsive() = 0;
  /// Why the generation has ended, if it has.
  virtual std::optional<fault> end() = 0;
  virtual bool is_any_rank_in_section() = 0;

  /// Collective. The generation ends in order, so that nothing is aborted. A process that `leaves`
  /// takes no part in the next regrouping, however long it takes to exit.
  void end_in_order(bool leaves = false) {
    round("the generation's end", {.ends_generation = true},
          leaves ? round_kind::departure : round_kind::exchange);
  }
};

}  // namespace stint::detail
