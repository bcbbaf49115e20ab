#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/health/options.hpp>
#include <stint/store/store.hpp>
#include <stint/topology/binding.hpp>

namespace stint {

/// From the least to the most telling.
enum class check_status : std::uint8_t { skipped, pass, warn, fail };

inline std::string name_of(check_status status) {
  return std::array{"skipped", "pass", "warn", "fail"}.at(static_cast<std::size_t>(status));
}

struct check_result {
  std::string name{};
  check_status status = check_status::skipped;
  std::string detail{};

  /// Adds to the detail, and keeps the more telling status.
  void note(check_status found, const std::string& text) {
    status = std::max(status, found);
    detail += (detail.empty() ? "" : "; ") + text;
  }
};

/// Tries this host and all of its GPUs, as `stint check` does. It starts CUDA if there is any.
STINT_INLINE std::vector<check_result> check_host(const check_options& setup,
                                                  const std::optional<any_store>& storage = {});

namespace detail {

/// What some checks are about.
struct patient {
  topology::host machine{};
  std::vector<topology::gpu> gpus{};
  std::vector<topology::nic> nics{};
  std::optional<int> ordinal{};  ///< Of the one GPU to load. Without it, all that are visible.
  bool uses_gpus = true;
  bool speaks_for_host = true;  ///< One of a host's processes sees to what they share.
  std::optional<any_store> storage{};
};

STINT_INLINE std::vector<check_result> examine(const patient& whom, const check_options& setup);

}  // namespace detail
}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/health/checks.ipp>
#endif
