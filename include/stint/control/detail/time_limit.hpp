#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <string>

#include <stint/control/preemption_options.hpp>
#include <stint/core/detail/parallel_tasks.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/core/run_program.hpp>

namespace stint::detail {

/// Tells the training thread when the job has to stop for its end time. An operator can move a
/// Slurm job's, which no variable shows, so that one is asked for in the background.
class time_limit {
 public:
  explicit time_limit(const preemption_options& setup)
      : margin_{setup.stop_margin},
        slurm_job_{setup.slurm_job},
        end_{std::make_shared<std::atomic<double>>(setup.end_time)} {}

  bool may_change() const { return !slurm_job_.empty(); }

  /// Asks Slurm every half margin. One process of a job calls it, to spare Slurm's controller.
  /// It comes after `is_reached`, which gives no verdict while a question is open.
  void follow() {
    if (may_change() && elapsed_since(asked_) > std::max(margin_ / 2, seconds{1})) ask();
  }

  /// Whether a step of that length would end too late. Once true, it stays so.
  bool is_reached(seconds step = {}) {
    if (is_reached_ || !seems_reached(step)) return is_reached_;
    if (may_change() && elapsed_since(asked_) > step + 2 * patience) {
      ask();
      asking_.await(deadline_after(seconds{0.5}));  // Or else the next call has the answer.
    }
    return is_reached_ = asking_.idle() && seems_reached(step);
  }

 private:
  static constexpr seconds patience{5};

  bool seems_reached(seconds step) const {
    const double end = *end_;
    // A margin that takes the whole time would have the job requeued for ever.
    const double stop = std::max(end - margin_.count(), (begun_ + end) / 2);
    return end > 0 && unix_time() + step.count() > stop;
  }

  /// Without an answer, as in a container that lacks `squeue`, the last known time holds.
  void ask() {
    if (!asking_.idle()) return;
    asked_ = clock::now();
    auto variables = environment::of_process();
    variables.set("SLURM_TIME_FORMAT", "%s");
    asking_.start("stint-slurm", [variables, job = slurm_job_, end = end_] {
      const auto answer = run_program({"squeue", "--noheader", "--format=%e", "--jobs=" + job},
                                      patience, variables);
      if (const auto time = integer_in<std::int64_t>(trimmed(answer.output)))
        *end = static_cast<double>(*time);
    });
  }

  seconds margin_;
  std::string slurm_job_;
  std::shared_ptr<std::atomic<double>> end_;  ///< In Unix seconds.
  double begun_ = unix_time();
  instant asked_ = clock::now() - std::chrono::hours{24 * 365};
  parallel_tasks asking_;
  bool is_reached_ = false;
};

}  // namespace stint::detail
