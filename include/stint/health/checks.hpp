#pragma once

#include <optional>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/health/check_result.hpp>
#include <stint/health/detail/checks/check_target.hpp>
#include <stint/health/options.hpp>
#include <stint/store/store.hpp>

namespace stint {

/// Checks this host and all of its GPUs, as `stint check` does. It blocks, and starts CUDA if it
/// can.
STINT_INLINE std::vector<check_result> check_host(const check_options& setup,
                                                  const std::optional<any_store>& storage = {});

namespace detail {

/// Runs the same checks on a target, as a job does for each rank before it trains.
STINT_INLINE std::vector<check_result> examine(const check_target& target,
                                               const check_options& setup);

}  // namespace detail
}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/health/checks.ipp>
#endif
