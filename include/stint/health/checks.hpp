#pragma once

#include <functional>
#include <optional>
#include <string>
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

/// A host that a run is to be told about.
struct run_admission {
  any_store run;
  any_store rendezvous;
  health_options rules;
  std::string host;
  std::string node;  ///< Empty means the host.
  int hosts = 1;     ///< Of the job.
};

/// Treats this host as one that asks to join the run: waits for its NVLink fabric, logs what
/// `check` finds, and puts the node in quarantine if that calls for it.
STINT_INLINE void admit_host(const run_admission& to,
                             const std::function<std::vector<check_result>()>& check);

namespace detail {

/// Runs the same checks on a target, as a job does for each rank before it trains.
STINT_INLINE std::vector<check_result> run_checks(const check_target& target,
                                                  const check_options& setup);

}  // namespace detail
}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/health/checks.ipp>
#endif
