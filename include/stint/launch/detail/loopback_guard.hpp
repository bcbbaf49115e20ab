#pragma once

#include <fmt/core.h>

#include <cmath>
#include <span>
#include <string>
#include <utility>

#include <stint/core/detail/hash.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// Keeps a job's hosts from each training alone. A launcher that starts only a part of the ranks
/// and has no address listens on loopback, which is right only if the other launchers are on the
/// same machine. So each leaves a marker that names its network, and looks for the others'.
/// A marker holds the time of its last renewal, so that a killed launcher's expires.
class loopback_guard {
 public:
  loopback_guard(any_store rendezvous, seconds join_timeout)
      : store_{std::move(rendezvous)}, until_{deadline_after(2 * join_timeout)} {
    renew();
  }

  loopback_guard(const loopback_guard&) = delete;
  loopback_guard& operator=(const loopback_guard&) = delete;

  /// After a conflict the marker stays, for the other hosts to find.
  ~loopback_guard() {
    try {
      if (!has_conflict_) store_.remove(key_of(own_));
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): an explicit address overrides it.
    }
  }

  static constexpr auto advice =
      "this run has launchers on other hosts, which cannot reach this one on loopback; give all of "
      "them --address auto, or an address or an interface (a launcher that was killed counts for "
      "a minute)";

  /// It looks only while the job may be forming. A host that comes later finds this one's marker.
  bool finds_other_host() try {
    if (elapsed_since(renewed_) > lifetime / 4) renew();
    if (clock::now() > until_) return false;
    for (const auto& name : store_.list(folder)) has_conflict_ |= name != own_ && is_alive(name);
    return has_conflict_;
  } catch (const storage_error&) {
    return false;
  }

 private:
  static constexpr auto folder = "loopback";
  static constexpr seconds lifetime{60};

  static std::string key_of(const std::string& name) { return folder + ("/" + name); }

  void renew() {
    renewed_ = clock::now();
    store_.replace(key_of(own_), bytes_of(std::to_string(std::llround(unix_time()))));
  }

  bool is_alive(const std::string& name) const {
    std::string text(20, '\0');
    text.resize(store_.read(key_of(name), 0, std::as_writable_bytes(std::span{text})).value_or(0));
    const auto renewed = static_cast<double>(integer_in<std::int64_t>(text).value_or(0));
    return unix_time() < renewed + lifetime.count();
  }

  any_store store_;
  instant until_;
  instant renewed_;
  std::string own_ = fmt::format("{:016x}", hash_of(bytes_of(namespace_identity("net"))));
  bool has_conflict_ = false;
};

}  // namespace stint::detail
