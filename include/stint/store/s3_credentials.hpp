#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

namespace stint {

struct s3_credentials {
  std::string key_id{};
  std::string secret{};
  std::string session_token{};
  std::optional<std::chrono::system_clock::time_point> expiry{};
};

/// Gives an `s3_store` its credentials: before the first request, ahead of their expiry, and when
/// the server rejects them. It throws `storage_error` if a retry may work, or else `config_error`.
using s3_credential_source = std::function<s3_credentials()>;

}  // namespace stint
