#pragma once

#include <fmt/core.h>

#include <string>
#include <utility>

#include <stint/core/detail/hash.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// Keeps a job's hosts from each training alone. A launcher that starts only a part of the ranks
/// and has no address listens on loopback, which is right only if the other launchers are on the
/// same machine. So each leaves a marker that names its network, and looks for the others'.
class loopback_guard {
 public:
  loopback_guard(any_store rendezvous, seconds join_timeout)
      : store_{std::move(rendezvous)}, until_{deadline_after(2 * join_timeout)} {
    store_.replace(own_key(), {});
  }

  loopback_guard(const loopback_guard&) = delete;
  loopback_guard& operator=(const loopback_guard&) = delete;

  /// After a conflict the marker stays, for the other hosts to find.
  ~loopback_guard() {
    try {
      if (!has_conflict_) store_.remove(own_key());
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): an explicit address overrides it.
    }
  }

  static constexpr auto advice =
      "this run has launchers on other hosts, which cannot reach this one on loopback; give all of "
      "them --address auto, or an address or an interface";

  /// Only while the job may be forming. A host that comes later finds this one's marker.
  bool finds_other_host() try {
    if (clock::now() > until_) return false;
    for (const auto& name : store_.list(folder)) has_conflict_ = has_conflict_ || name != own_;
    return has_conflict_;
  } catch (const storage_error&) {
    return false;
  }

 private:
  static constexpr auto folder = "loopback";

  std::string own_key() const { return folder + ("/" + own_); }

  any_store store_;
  instant until_;
  std::string own_ = fmt::format("{:016x}", hash_of(bytes_of(namespace_identity("net"))));
  bool has_conflict_ = false;
};

}  // namespace stint::detail
