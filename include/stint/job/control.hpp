#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <stint/core/box.hpp>
#include <stint/core/config.hpp>
#include <stint/elastic/dump.hpp>
#include <stint/job/options.hpp>

namespace stint {
namespace detail {
class remote_job;
}

/// Steers a run from outside, as `stint ctl` and `stint rollback` do. It proves the job's secret as
/// a member would, and each change is recorded in the event log.
///
/// A call throws `config_error` if it is refused or the job is not running, having changed nothing.
/// It throws `error` after `timeout`, saying whether the command lapses or has been taken up.
class job_control {
 public:
  /// Of `setup` it uses the stores and the secret.
  STINT_INLINE explicit job_control(const options& setup, seconds timeout = seconds{600});

  struct run_status {
    /// `running`, `finished`, `preempted`, or `interrupted` if its processes are gone.
    std::string state;
    std::int64_t generation = 0;
    std::vector<member> members{};  ///< Of that generation.
    int spares = 0;
    std::vector<std::string> quarantined{};
  };

  /// It needs no secret. For a job on other hosts it waits for a beat.
  STINT_INLINE run_status status();

  /// Gives the step, once its checkpoint is durable.
  STINT_INLINE std::int64_t save();

  /// All ranks stop at one step, save it and finish. Gives the step.
  STINT_INLINE std::int64_t stop();

  /// The host's ranks hand their state over and exit. None of its processes joins the run again, in
  /// this launch or a later one, until `unquarantine`. Gives the last step that they made.
  STINT_INLINE std::int64_t evict(const std::string& host);

  /// These two also work on a run that is stopped.
  STINT_INLINE void unquarantine(const std::string& host);
  /// The run goes on from that step's checkpoint, and leaves `skip` out of the order of its
  /// samples.
  /// Without a record of any generation, the job may be running with another rendezvous, so that
  /// needs the caller's word.
  STINT_INLINE void roll_back(std::int64_t step, flat_range skip = {},
                              bool is_surely_stopped = false);

  struct saved_dump {
    std::string path;
    std::vector<rank_dump> ranks;
  };

  /// Asks each rank directly, so it works while the job hangs.
  STINT_INLINE saved_dump dump();

 private:
  std::shared_ptr<detail::remote_job> job_;
};

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/job/control.ipp>
#endif
