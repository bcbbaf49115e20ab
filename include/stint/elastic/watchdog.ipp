#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/recovery/restore_attempt.hpp>
#include <stint/elastic/detail/step_durations.hpp>
#include <stint/elastic/detail/watchdog/hang_detector.hpp>
#include <stint/elastic/watchdog.hpp>

namespace stint::detail {

/// Gives each generation a `hang_detector`, and explains a hang afterwards: with a dump, and by
/// comparing the calls that the ranks had made.
class watchdog_component final : public builtin_component {
 public:
  static constexpr auto name = "watchdog";

  watchdog_component(job_context& job, const watchdog_options& setup)
      : setup_{setup},
        dumper_{std::make_shared<hang_dumper>(job.stores.run, job.events, job.self.host(),
                                              setup.dump_stacks)},
        dumps_{job.rpc.serve(rpc_service::dump,
                             [this](std::string_view) { return pack(dumper_->look()); })} {
    job.fatal->before_exit([dumper = dumper_] { dumper->flush(); });
  }

  void after_join(generation_state& gen) override {
    committed_ = -1;
    detector_ = std::make_shared<hang_detector>(gen, *dumper_);
    dumper_->follow(gen.view, [this, &gen](rank_dump& dump) { describe(gen, dump); });
    gen.until_destroyed.push_back(std::make_shared<registration>(
        [this, &gen, detector = detector_] { end_generation(gen, *detector); }));
  }

  /// A stall may have been a difference in the ranks' calls, which would only come back.
  void before_restore(restore_attempt& restore) override {
    flight_recorder::require_same_calls(restore.gen.ranks(), stalled_calls_);
    stalled_calls_.clear();
  }

  void after_restore(generation_context& gen, restored_from /*source*/) override {
    committed_ = gen.step();
  }

  void after_update(generation_context& context, const committed_step& step) override {
    auto& gen = generation_state::of(context);
    committed_ = gen.step();
    gen.activity.end_step();
    if (gen.steps_made == 1) return;  // It includes the generation's start-up.
    steps_.note(step.duration);
    detector_->allow(
        steps_.timeout(setup_.hang_factor, setup_.min_hang_timeout, gen.job->rules.hang_timeout));
  }

 private:
  void describe(generation_state& gen, rank_dump& dump) const {
    dump.rank = gen.view.rank();
    dump.step = committed_;
    dump.collectives = gen.activity.calls().recent_calls();
    dump.phase = dump.step < 0 ? "connecting or restoring" : "in its own code";
    if (const auto open = gen.job->sections.longest())
      dump.phase = "in the section '" + *open + "'";
    if (const auto what = gen.activity.look().awaited) dump.phase = "waiting for " + *what;
  }

  void end_generation(generation_state& gen, const hang_detector& detector) {
    const bool is_stall = detector.has_ended_in_stall();
    dumper_->conclude(gen.view, is_stall);
    dumper_->forget(gen.number());
    if (&detector == detector_.get()) detector_.reset();
    if (!is_stall) return;
    stalled_calls_ =
        gen.activity.calls().recorded_calls(fmt::format("{}/{}", gen.number(), gen.steps_made));
  }

  watchdog_options setup_;
  std::shared_ptr<hang_dumper> dumper_;
  std::shared_ptr<hang_detector> detector_;   ///< Of the newest generation.
  std::atomic<std::int64_t> committed_ = -1;  ///< Negative until the state is restored.
  step_durations steps_;
  flight_recorder::calls_by_group stalled_calls_;
  registration dumps_;
};

}  // namespace stint::detail

namespace stint::components {

component_list watchdog(const watchdog_options& setup) {
  return detail::builtin<detail::watchdog_component>(detail::hook_order::watchdog, setup);
}

}  // namespace stint::components
