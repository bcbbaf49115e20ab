#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <mutex>
#include <utility>

#include <stint/core/error.hpp>
#include <stint/store/detail/text.hpp>
#include <stint/store/s3_credentials.hpp>

namespace stint::detail {

/// Holds the S3 client's credentials, and renews them ahead of their expiry. One thread renews
/// while the others use the old credentials, which also serve while the issuer is down.
class credential_cache {
 public:
  using key = std::shared_ptr<const s3_credentials>;

  explicit credential_cache(s3_credential_source source) : source_{std::move(source)} {}

  /// The credentials to sign with, or null if there is no source. Throws what the source throws.
  key current() {
    if (!source_) return nullptr;
    auto seen = held();
    if (seen.is_fresh()) return seen.credentials;
    std::unique_lock renewing{renewal_, std::try_to_lock};
    if (!renewing && seen.is_valid()) return seen.credentials;
    if (!renewing) renewing.lock();
    if (seen = held(); seen.is_fresh()) return seen.credentials;
    try {
      return hold(source_());
    } catch (const error&) {
      if (!seen.is_valid()) throw;
      return hold(*seen.credentials);
    }
  }

  /// Asks the source again after the server has rejected a key. True if there is another key.
  bool replace_rejected(const key& rejected) {
    if (!rejected) return false;
    const auto is_other = [&](const key& candidate) {
      return candidate->key_id != rejected->key_id || candidate->secret != rejected->secret ||
             candidate->session_token != rejected->session_token;
    };
    const std::scoped_lock renewing{renewal_};
    return is_other(held().credentials) || is_other(hold(source_()));
  }

 private:
  using wall_clock = std::chrono::system_clock;

  struct lease {
    key credentials;
    wall_clock::time_point renew_at = wall_clock::time_point::max();

    bool is_fresh() const { return credentials && wall_clock::now() < renew_at; }
    bool is_valid() const { return credentials && wall_clock::now() < credentials->expiry; }
  };

  lease held() {
    const std::scoped_lock lock{mutex_};
    return held_;
  }

  key hold(const s3_credentials& issued) {
    if (!is_one_word(issued.key_id) || !is_one_word(issued.session_token)) {
      throw config_error{"the S3 key id or session token has a space or an unprintable character"};
    }
    lease next{std::make_shared<const s3_credentials>(issued)};
    if (issued.expiry) {
      using span = wall_clock::duration;
      const auto now = wall_clock::now();
      const auto left = *issued.expiry - now;
      const auto margin = std::min<span>(left / 2, std::chrono::minutes{10});
      next.renew_at = now + std::max<span>(left - margin, std::chrono::milliseconds{100});
    }
    const std::scoped_lock lock{mutex_};
    held_ = next;
    return next.credentials;
  }

  s3_credential_source source_;
  std::mutex renewal_;
  std::mutex mutex_;
  lease held_;
};

}  // namespace stint::detail
