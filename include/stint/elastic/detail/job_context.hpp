#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/state.hpp>
#include <stint/device/detail/copier.hpp>
#include <stint/elastic/component.hpp>
#include <stint/elastic/detail/fatal_handler.hpp>
#include <stint/elastic/detail/local_topology.hpp>
#include <stint/elastic/detail/membership/restart_limit.hpp>
#include <stint/elastic/detail/recovery/late_changes.hpp>
#include <stint/elastic/detail/recovery/overlapped_healing.hpp>
#include <stint/elastic/detail/run_stores.hpp>
#include <stint/elastic/detail/save_policy.hpp>
#include <stint/elastic/detail/timeline.hpp>
#include <stint/elastic/detail/watchdog/sections.hpp>
#include <stint/elastic/rules.hpp>
#include <stint/net/detail/rpc_channel.hpp>

namespace stint::detail {

/// Why the loop ends before its last step. A later reason outranks an earlier one.
enum class stop_reason : std::uint8_t { none, stopped, preempted };

/// What a job lends to its components. It knows none of them, and lasts as long as the process.
struct job_context {
  membership_rules rules;
  allowed_changes allowed;
  local_process self;
  run_stores stores;
  std::string secret;
  std::shared_ptr<copier> device;
  std::shared_ptr<event_dispatcher> events;
  std::shared_ptr<fatal_handler> fatal;
  rpc_channel rpc;
  detail::sections sections;
  run_markers markers{stores.rendezvous};
  detail::timeline timeline{stores.checkpoints, stores.rendezvous};
  save_policy saves{};
  restart_limit restarts{};
  detail::late_changes late_changes{};
  batch_division batch{};

  /// A component may set these two when it is made: what the job's other processes must have in
  /// common with this one, and the name of the memory that its snapshots are in.
  fingerprint shared_settings{};
  std::string snapshot_memory_id{};
  bool compares_replicas = false;  ///< Likewise set by the component that does.
  bool checksums_state = false;    ///< Likewise.

  stop_reason stopping = stop_reason::none;
  std::int64_t last_restored_in = 0;       ///< A generation.
  std::optional<stint::mesh> last_mesh{};  ///< Of that generation.
  std::pair<const state_contents*, std::weak_ptr<const void>> last_state{};
  std::vector<std::shared_ptr<component>> components{};

  void note_restored(const state_contents& whole) { last_state = {&whole, whole.lifetime.watch()}; }
  /// The state that was last restored, or null if it is gone.
  const state_contents* live_state() const {
    return last_state.second.expired() ? nullptr : last_state.first;
  }

  /// All ranks call it in the same step.
  void stop(stop_reason why) { stopping = std::max(stopping, why); }
  bool is_stopping() const { return stopping != stop_reason::none; }

  /// The component that has that interface, or null.
  template <class Interface>
  Interface* find() const {
    for (const auto& each : components) {
      if (auto* found = dynamic_cast<Interface*>(each.get())) return found;
    }
    return nullptr;
  }

  /// The same, for a call of the user's that cannot do without it.
  template <class Interface>
  Interface& require(const std::string& call, const std::string& component_name) const {
    if (auto* found = find<Interface>()) return *found;
    throw config_error{"`" + call + "` needs a job with the " + component_name + " component"};
  }

  /// It may outlive the job.
  event_sink sink() const { return std::bind_front(&event_dispatcher::record, events); }
};

}  // namespace stint::detail
