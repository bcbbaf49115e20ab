#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <stint/checkpoint/changes.hpp>
#include <stint/core/config.hpp>
#include <stint/core/event.hpp>
#include <stint/core/exchange.hpp>
#include <stint/core/fingerprint.hpp>
#include <stint/core/state.hpp>
#include <stint/device/detail/copier.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

struct history;

using wanted_blocks = std::vector<const block*>;

/// Collective. Fills the wanted blocks so that what several ranks want is read by one. It calls
/// `read` once, with this rank's share, and passes that around if `read` gives true, as it must on
/// all ranks or none.
using shared_read = std::function<void(const wanted_blocks&,
                                       const std::function<bool(const wanted_blocks&)>& read)>;

/// The `shared_read` of a rank that shares nothing.
inline void read_alone(const wanted_blocks& wanted,
                       const std::function<bool(const wanted_blocks&)>& read) {
  read(wanted);
}

/// What a job or a `checkpointer` gives `load_newest`: where to read, and what to accept.
struct load_context {
  any_store run;
  copier* device;
  /// An all-gather, which may leave out texts that repeat. Empty for a rank that decides alone.
  text_exchange exchange;
  event_sink on_event;
  /// If set, a checkpoint with any other tensor is refused.
  const std::set<std::string>* known_names = nullptr;
  /// Unless it is empty, `identity` must match the checkpoint's. `settings` may differ, which is
  /// logged.
  fingerprint identity{};
  fingerprint settings{};
  allowed_changes allowed{};
  /// Gives all tensors their initial values. It is called on all ranks if any has a new one.
  std::function<void()> initialise{};
  /// The run's rollbacks. If null, they are read from the store.
  const history* past = nullptr;
  /// Collective. An abandoned checkpoint is used only if no other is left.
  std::function<bool(version)> is_abandoned{};
  /// Whether this rank looks for checkpoints. With an exchange, one is enough.
  bool lists = true;
  shared_read read_once = read_alone;
};

/// Loads the newest checkpoint that is sound for every rank; nothing if the run has none. No rank
/// writes to its state until all have found that the checkpoint fits.
STINT_INLINE std::optional<version> load_newest(state_contents& whole, const load_context& context);

}  // namespace stint::detail

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/checkpoint/detail/load/loader.ipp>
#endif
