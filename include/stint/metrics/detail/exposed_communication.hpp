#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <string_view>

#include <stint/core/event.hpp>
#include <stint/metrics/run_summary.hpp>

namespace stint::detail {

/// Averages what `step` events say of the waits for each group, and of the pipeline's bubble.
class exposed_communication {
 public:
  void add(const event& step) {
    constexpr std::string_view prefix = "exposed.";
    bool is_timed = false;
    for (const auto& [field, value] : step.fields) {
      if (!field.starts_with(prefix)) continue;
      waits_[field.substr(prefix.size())] += std::max(0.0, step.number(field));
      is_timed = true;
    }
    steps_ += is_timed ? 1 : 0;
    const double pass = std::max(0.0, step.number("pass_s"));
    in_passes_ += pass;
    idle_in_passes_ += pass * std::clamp(step.number("bubble"), 0.0, 1.0);
  }

  void fill_in(run_summary& run) const {
    for (const auto& [group, total] : waits_) run.exposed[group] = total / steps_;
    if (in_passes_ > 0) run.bubble = idle_in_passes_ / in_passes_;
  }

  template <class Io>
  friend void fields(Io io, exposed_communication& self) {
    io("waits", self.waits_);
    io("steps", self.steps_);
    io("in_passes", self.in_passes_);
    io("idle_in_passes", self.idle_in_passes_);
  }

 private:
  std::map<std::string, double> waits_;
  double steps_ = 0;
  double in_passes_ = 0;
  double idle_in_passes_ = 0;
};

}  // namespace stint::detail
