#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include <stint/core/detail/random.hpp>
#include <stint/device/cpu.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/recovery/restore_attempt.hpp>
#include <stint/elastic/recovery.hpp>
#include <stint/job/options.hpp>

#include "modelled_tree.hpp"

namespace scale {

/// One process of a job with recovery, snapshots and checkpointing, but without the membership
/// protocol and a communicator. It calls the components' hooks in the order of `generation_impl`.
class job_process {
 public:
  job_process(const stint::options& setup, const stint::detail::run_stores& stores)
      : job_{make_context(setup, stores)} {
    auto parts = stint::components::recovery();
    parts += stint::components::snapshots(setup);
    parts += stint::components::checkpointing(setup);
    for (const auto& each : parts.factories()) job_->components.push_back(each.make(*job_));
    self_ = {job_->rpc.self(), job_->rpc.self().port, setup.host};
    self_.memory = job_->snapshot_memory_id;
    self_.where = setup.location;
    self_.local_rank = setup.local_rank;
    self_.has_nvlink = true;
  }

  job_process(const job_process&) = delete;
  job_process& operator=(const job_process&) = delete;
  ~job_process() { release_state(); }

  const stint::detail::process& self() const { return self_; }
  std::int64_t step() const { return gen_->step(); }

  void join(modelled_tree& tree, int rank) {
    release_state();
    {
      stint::detail::join_attempt attempt{gen_ ? gen_->number() : 0, [] { return false; }};
      gen_.reset();
      for_each_builtin([&](auto& each) { each.before_join(attempt); });
    }
    stint::detail::generation_view view;
    static_cast<stint::detail::local_view&>(view) = tree.view_of(rank);
    job_->events->begin_generation(view);
    gen_ = std::make_unique<stint::detail::generation_state>(
        job_, view, std::make_unique<modelled_tree::link>(tree, rank), self_);
    for_each_builtin([&](auto& each) { each.after_join(*gen_); });
  }

  stint::restored_from restore(stint::state& state, const std::function<void()>& initialise) {
    auto& whole = stint::detail::state_access::of(state);
    await_snapshot();
    gen_->ranks().barrier("the run's progress");
    stint::detail::restore_attempt attempt{*gen_, whole, initialise, {}};
    attempt.markers = stint::detail::from_coordinator(gen_->ranks(), "the markers", [&] {
      auto markers = job_->markers.all();
      job_->timeline.refresh(markers);
      return markers;
    });
    for_each_builtin([&](auto& each) { each.before_restore(attempt); });
    const auto source = attempt.run();
    gen_->restored = &whole;
    job_->note_restored(whole);
    for (const auto& each : job_->components) each->after_restore(*gen_, source);
    job_->last_restored_in = gen_->number();
    return source;
  }

  /// What follows a step, so that each can be measured alone.
  enum class sequel : std::uint8_t { nothing, snapshot, save };

  void commit(sequel wanted, const std::function<void()>& update) {
    auto& whole = gen_->state();
    release_state();
    const stint::step_report report;
    stint::step_vote mine{gen_->view.rank()};
    mine.raise(stint::step_vote::save, wanted == sequel::save);
    for (const auto& each : job_->components) each->before_vote(*gen_, report, mine);
    if (wanted != sequel::snapshot) mine.raw().busy = true;
    const stint::step_vote all{
        0, gen_->ranks().round("the end of a step", mine.raw(), stint::detail::round_kind::step)};

    const stint::version next{gen_->number(), step() + 1};
    whole.invalidate();
    update();
    whole.remember_small_values();
    whole.confirm(next, gen_->number());
    ++gen_->steps_made;
    for (const auto& each : job_->components)
      each->after_update(*gen_, {report, mine, all, stint::seconds{1}});
  }

  void finish() {
    gen_->ranks().barrier("the end of the loop");
    for (const auto& each : job_->components) each->finish(*gen_);
    gen_->ranks().round("the finish", {}, stint::detail::round_kind::finish);
  }

  void await_snapshot() const { job_->saves.await_snapshot(); }
  void await_writes() const { job_->saves.checkpoints->await_writes(); }

 private:
  static std::shared_ptr<stint::detail::job_context> make_context(
      const stint::options& setup, const stint::detail::run_stores& stores) {
    using namespace stint::detail;
    const std::string secret = "the benchmark's secret";
    const auto events = std::make_shared<event_dispatcher>(stores.run, false, setup.on_event);
    local_process self{setup.host, {}, setup.local_rank, setup.local_size};
    self.machine.name = setup.host;
    self.machine.where = setup.location;
    // NOLINTNEXTLINE(modernize-make-shared): it cannot initialise an aggregate with braces.
    return std::shared_ptr<job_context>{
        new job_context{setup,
                        {},
                        std::move(self),
                        stores,
                        secret,
                        std::make_shared<device_copier<stint::cpu>>(stint::cpu{}),
                        events,
                        std::make_shared<fatal_handler>(events, setup.host, setup.on_fatal),
                        {random_bits() | 1U, setup.address, secret,
                         std::bind_front(&event_dispatcher::record_rejection, events)},
                        sections{[](instant) {}}}};
  }

  void for_each_builtin(const std::function<void(stint::detail::builtin_component&)>& hook) const {
    for (const auto& each : job_->components)
      hook(dynamic_cast<stint::detail::builtin_component&>(*each));
  }

  void release_state() const noexcept {
    for (const auto& each : job_->components) each->release_state();
  }

  std::shared_ptr<stint::detail::job_context> job_;
  stint::detail::process self_;
  std::unique_ptr<stint::detail::generation_state> gen_;
};

}  // namespace scale
