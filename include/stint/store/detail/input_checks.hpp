#pragma once

#include <fmt/core.h>

#include <string>

#include <stint/core/detail/posix.hpp>
#include <stint/core/half.hpp>
#include <stint/core/time.hpp>

// The checks of a user's settings that the S3 and etcd stores share. Each throws `config_error`.
namespace stint::detail {

inline void require_setting(bool holds, const std::string& otherwise) {
  if (!holds) throw config_error{otherwise};
}

inline void require_request_timeout(const char* service, seconds timeout) {
  const auto value = timeout.count();
  require_setting(
      is_finite(static_cast<float>(value)) && value >= 0.1 && value <= 1e6,
      fmt::format("the {} timeout of {:g} s is not within 0.1 s to 1e6 s", service, value));
}

/// The error leaves the path out, since a user may have given a secret in place of its file.
inline void require_readable_file(const char* setting, const std::string& path) {
  if (path.empty() || ::access(path.c_str(), R_OK) == 0) return;
  throw config_error{fmt::format("cannot read the file of {}: {}", setting, errno_text())};
}

}  // namespace stint::detail
