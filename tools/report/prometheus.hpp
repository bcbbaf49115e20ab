#pragma once

#include <fmt/core.h>

#include <map>
#include <string>

#include <stint/core/printable.hpp>

#include "json_output.hpp"
#include "run_record.hpp"

namespace report {

/// A run in Prometheus's text format. All metrics are gauges, since a rollback can lower any.
class exposition {
 public:
  explicit exposition(const run_record& record) {
    const auto& run = record.summary;
    add("goodput_ratio", "Productive over allocated rank-seconds.", run.goodput());
    add("goodput_with_spares_ratio", "With idle spares counted as allocated.",
        run.goodput_with_spares());
    if (run.mfu) add("mfu_ratio", "Model FLOPs utilisation of the productive steps.", *run.mfu);
    add("step", "The steps that have been committed.", double(run.steps));
    add("generations", "Memberships so far.", double(run.generations));
    add("faults", "Faults so far.", double(run.faults));
    add("checkpoints", "Checkpoints that have become durable.", double(run.checkpoints));
    if (const auto& step = record.last_step) {
      add("last_step_timestamp_seconds", "When the last step was committed.", step->time);
      add("spares", "The spares at that step.", step->number("spares"));
    }
    add("allocated_rank_seconds", "The wanted ranks over the run's time.", run.allocated);
    add("productive_rank_seconds", "The ideal time of the steps that have survived.",
        run.productive);
    add("idle_spare_rank_seconds", "Of spares that waited.", run.idle_spares);
    add("badput_rank_seconds", "Lost, by cause.", "cause", run.badput);
    add("slow_steps_rank_seconds", "The badput of slow steps, by cause.", "cause", run.slow_steps);
    if (const auto& step = run.mean_step) {
      add("mean_step_seconds", "A mean step, by part.", "part",
          {{"compute", step->compute},
           {"communication", step->communication},
           {"waiting", step->waiting}});
    }
    add("value", "The newest of each series, the user's among them.", "name", record.values);
    add("findings", "Signs of sickness so far.", "node", record.findings);
  }

  const std::string& text() const { return text_; }

 private:
  /// Without control characters, JSON's strings are Prometheus's too, and are valid UTF-8.
  static std::string quoted(const std::string& text) { return json_text(stint::printable(text)); }

  void declare(const char* name, const char* help) {
    text_ += fmt::format("# HELP stint_{0} {1}\n# TYPE stint_{0} gauge\n", name, help);
  }

  void add(const char* name, const char* help, double value) {
    declare(name, help);
    text_ += fmt::format("stint_{} {}\n", name, value);
  }

  void add(const char* name, const char* help, const char* label,
           const std::map<std::string, double>& values) {
    declare(name, help);
    for (const auto& [of, value] : values) {
      text_ += fmt::format("stint_{}{{{}={}}} {}\n", name, label, quoted(of), value);
    }
  }

  std::string text_;
};

}  // namespace report
