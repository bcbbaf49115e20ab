#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <stint/core/config.hpp>
#include <stint/device/detail/copier.hpp>
#include <stint/health/finding.hpp>
#include <stint/job/detail/generation_impl.hpp>
#include <stint/job/options.hpp>
#include <stint/topology/binding.hpp>

namespace stint::detail {

/// All of `job` that does not depend on the communicator's type: membership, and the components.
class job_impl {
 public:
  STINT_INLINE job_impl(options setup, const component_list& parts, backend_facts backend,
                        std::shared_ptr<copier> device, std::optional<int> gpu);

  STINT_INLINE const topology::binding& binding() const;

  /// Null once the job is complete.
  STINT_INLINE std::unique_ptr<generation_impl> join(const std::function<void()>& warm_up_backend);
  STINT_INLINE void preempt();
  STINT_INLINE void report(finding sign);

 private:
  std::shared_ptr<job_member> member_;  ///< Shared with the generations, which may outlive this.
  std::string restart_notice_;  ///< Why processes restart although the user did not ask for it.
  bool has_warmed_up_ = false;
};

}  // namespace stint::detail

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/job/detail/job_impl.ipp>
#endif
