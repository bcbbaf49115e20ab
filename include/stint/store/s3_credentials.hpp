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

/// Called before the first request, some time before the expiry, and when the server rejects a
/// key. It throws `storage_error` if it is worth calling again, and otherwise `config_error`.
using s3_credential_source = std::function<s3_credentials()>;

}  // namespace stint
