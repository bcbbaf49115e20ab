#pragma once

#include <fmt/core.h>

#include <chrono>
#include <cstdint>
#include <cstdio>

#include <stint/core/time.hpp>

namespace gpt {

/// Prints a line about once a second, with the rates since the line before.
class progress {
 public:
  struct workload {
    std::int64_t steps;
    double tokens_per_step;
    double flops_per_step;
    double peak_flops;  ///< Of all ranks, or 0.
    int ranks;
  };

  progress(const workload& work, std::int64_t step) : work_{work}, shown_step_{step} {}

  void show(std::int64_t step, float loss) {
    const auto now = std::chrono::steady_clock::now();
    const double passed = stint::seconds{now - shown_at_}.count();
    if (passed < 1 && step != work_.steps && shown_any_) return;
    const double rate = static_cast<double>(step - shown_step_) / passed;
    const auto left = static_cast<std::int64_t>(static_cast<double>(work_.steps - step) / rate);
    const auto mfu =
        work_.peak_flops > 0
            ? fmt::format("{:>4.1f}%", 100 * rate * work_.flops_per_step / work_.peak_flops)
            : "unknown";
    fmt::print("step {:>5}/{}  loss {:.3f}  {:>6.0f} tokens/s  MFU {}  ETA {}:{:02}  ranks {}\n",
               step, work_.steps, loss, rate * work_.tokens_per_step, mfu, left / 60, left % 60,
               work_.ranks);
    std::fflush(stdout);
    shown_step_ = step;
    shown_at_ = now;
    shown_any_ = true;
  }

 private:
  workload work_;
  std::int64_t shown_step_;
  std::chrono::steady_clock::time_point shown_at_ = std::chrono::steady_clock::now();
  bool shown_any_ = false;
};

}  // namespace gpt
