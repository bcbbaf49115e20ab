#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <stint/comm/collectives.hpp>
#include <stint/core/config.hpp>
#include <stint/elastic/detail/checks/step_calls.hpp>

namespace stint::detail {

class generation_state;

/// Ties a generation's groups to its flight recorder, its watchdog and its control tree.
struct group_hooks {
  generation_state* gen;
  std::shared_ptr<step_calls> calls;

  /// Calls `make` once all ranks have asked for that group.
  STINT_INLINE void agree_on(const planned_split& plan, const std::vector<int>& chosen,
                             const std::function<void()>& make) const;
  /// Calls `make`, which waits for the group's members alone.
  STINT_INLINE void await_members(const planned_split& plan,
                                  const std::function<void()>& make) const;
  /// Gives what must see the group's calls.
  STINT_INLINE std::function<void(const operation&)> recorder_for(const planned_split& group) const;
  /// What metrics call the group. The world goes by the first axis that shares its communicator.
  STINT_INLINE std::string label_of(const planned_split& group) const;
  /// `probe` names a group that has a call under way. It is called on another thread.
  STINT_INLINE void probe_with(std::function<std::optional<std::string>()> probe) const;
};

}  // namespace stint::detail

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/elastic/detail/groups/group_hooks.ipp>
#endif
