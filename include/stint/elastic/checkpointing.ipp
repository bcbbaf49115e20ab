#include <fmt/core.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include <stint/elastic/checkpointing.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/checkpointing/checkpoint_restore.hpp>
#include <stint/elastic/detail/checkpointing/emergency_save.hpp>
#include <stint/elastic/detail/checkpointing/receipt_tree.hpp>
#include <stint/elastic/detail/checkpointing/save_driver.hpp>
#include <stint/elastic/detail/checkpointing/save_schedule.hpp>

namespace stint::detail {

/// Decides when a job saves: on its schedule, when the vote asks, and at each end that it foresees.
class checkpointing_component final : public builtin_component, checkpoint_tier {
 public:
  static constexpr auto name = "checkpointing";

  checkpointing_component(job_context& job, checkpointing_options setup)
      : job_{&job},
        setup_{std::move(setup)},
        writer_{job.stores.checkpoints,
                job.device,
                {{setup_.keep_checkpoints, job.rules.hang_timeout, job.sink(),
                  job.rules.fingerprint, setup_.keep_every, on_durable()},
                 std::bind_front(&generation_records::has_successor,
                                 generation_records{job.stores.rendezvous}),
                 job.rules.live_fingerprint,
                 receipts_}} {
    job.saves.checkpoints = this;
  }

  checkpointing_component(const checkpointing_component&) = delete;
  checkpointing_component& operator=(const checkpointing_component&) = delete;

  /// For a job that ends without `finish`. It has left its generation, so this holds up nobody.
  // NOLINTNEXTLINE(bugprone-exception-escape): only if memory runs out.
  ~checkpointing_component() override {
    if (!awaits_write_ && std::uncaught_exceptions() == 0) return;
    failure_of([&] { driver_.await_before_exit(is_last_save_begun_ || is_ending_job_); });
  }

  void after_join(generation_state& gen) override { receipts_->enter(gen); }

  void before_restore(restore_attempt& restore) override {
    if (std::exchange(is_saving_for_join_, false)) {
      const auto section = restore.gen.saving_section("a checkpoint for a join");
      ignoring_store_failure([&] { writer_.drain(); });
    }
    restore.tiers[restore_attempt::tier::checkpoint] = [&] {
      return restore_from_checkpoint(restore);
    };
  }

  void after_restore(generation_context& context, restored_from source) override {
    auto& gen = generation_state::of(context);
    loaded_ = source == restored_from::checkpoint ? gen.state().at : version{};
    is_last_save_begun_ = is_ending_job_ = false;
    lag_.begin_generation(gen.step());
    schedule_.begin_generation(gen.step(), count_losses(gen, source));
    // With snapshots, the staging area's pages are touched behind the second step instead.
    if (schedule_.every() > 0 && !job_->saves.takes_snapshots())
      writer_.prepare(gen.state(), gen.mesh());
  }

  void before_vote(generation_context& gen, const step_report& /*report*/,
                   step_vote& mine) override {
    writer_.throw_if_state_is_misused();
    if (*abandoned_generation_ == gen.number()) throw regroup{"the run has been rolled back"};
    mine.raise(save_policy::save_is_due, is_due(gen));
    mine.raise(save_policy::writer_is_busy, writer_.busy());
    mine.raise(save_policy::write_has_failed, writer_.has_failed());
  }

  void after_update(generation_context& context, const committed_step& step) override {
    auto& gen = generation_state::of(context);
    const bool is_writing = step.vote.is_raised(save_policy::writer_is_busy);
    const bool has_failed = step.vote.is_raised(save_policy::write_has_failed);
    const bool begins = save_policy::begins_save(step.vote);
    const bool is_skipped = !begins && step.vote.is_raised(save_policy::save_is_due);
    if (gen.steps_made == 1) emergency_.track(gen);
    if (auto tuned = schedule_.note(gen.step(), step.duration, is_writing, begins))
      gen.announce(*std::move(tuned));
    if (auto lag =
            begins || is_skipped ? lag_.note(gen.step(), is_writing, has_failed) : std::nullopt) {
      gen.announce(*std::move(lag));
    }

    is_saving_for_join_ = join_needs_checkpoint(gen);
    if (begins || is_saving_for_join_) {
      gen.blocked += time_taken([&] { driver_.begin(gen); });
    } else if (!is_writing && !has_failed && may_lack_manifest(gen)) {
      writer_.complete_last();
    } else if (is_skipped) {
      gen.announce(
          {"checkpoint", 0, {{"step", gen.step()}, {"status", "skipped"}, {"blocked_s", 0.0}}});
    } else if (gen.steps_made == 2 && schedule_.every() > 0 && job_->saves.takes_snapshots()) {
      writer_.prepare(gen.state(), gen.mesh());
    }
  }

  void finish(generation_context& context) override {
    auto& gen = generation_state::of(context);
    gen.blocked += time_taken([&] { driver_.save_durably(gen, saves_at_finish()); });
    awaits_write_ = false;
  }

  void release_state() noexcept override { writer_.await_copy(); }

 private:
  bool copies_after_step(const generation_state& gen) const override {
    return schedule_.every() > 2 && (is_due(gen) || gen.steps_made == 1);
  }

  bool saves_at_finish() const override {
    return setup_.checkpoint_at_finish || job_->is_stopping();
  }
  version newest_save() const override { return writer_.newest(); }

  bool may_have_deleted(std::int64_t step, std::size_t kept) const override {
    return std::cmp_greater_equal(kept, setup_.keep_checkpoints) && step >= schedule_.first();
  }

  void keep_one_through(std::int64_t step) override { writer_.keep_one_through(step); }
  void await_writes() override { writer_.drain(); }
  void save_late_changes(const generation_state& gen) override { driver_.add_late_changes(gen); }

  /// The user's code after the loop comes before `finish`, and may fail or take long. It may
  /// already have failed on another rank, so this goes ahead even if the generation has ended.
  void save_if_last(generation_state& gen, const step_vote& vote) override {
    const bool is_preempted = job_->stopping == stop_reason::preempted;
    if (is_preempted) writer_.make_urgent();
    const bool ends_loop = gen.step() == gen.last_step && setup_.checkpoint_at_finish;
    if (!ends_loop && !job_->is_stopping()) return;
    if (!driver_.has_begun(gen)) {
      const auto section =
          gen.section("the last checkpoint", job_->rules.hang_timeout + seconds{10});
      gen.blocked += time_taken([&] {
        const bool is_writing = vote.is_raised(save_policy::writer_is_busy);
        if (is_writing && !is_preempted && !driver_.writers_become_idle(gen)) return;
        ignoring_store_failure([&] { driver_.begin(gen); });  // `finish` meets it again.
      });
    }
    is_last_save_begun_ = driver_.has_begun(gen);
    awaits_write_ = awaits_write_ || is_last_save_begun_;
  }

  void save_durably(generation_state& gen) override { driver_.save_durably(gen, true); }

  void save_before_giving_up(generation_state& gen) override {
    if (!has_anything_to_save(gen)) return;
    const auto section = gen.saving_section("the last checkpoint");
    driver_.try_to_save(gen, true);
  }

  /// If the exception strikes all ranks, their parts make a checkpoint.
  void save_before_unwinding(generation_state& gen, bool ends_job) override {
    if (!has_anything_to_save(gen) || gen.state().at == loaded_) return;
    if (!gen.state().blocks.is_all_held()) return;  // The update has thrown.
    if (!driver_.has_begun(gen)) driver_.begin(gen);
    // After the loop no rank trains on, so waiting here holds up nobody, and the program may exit.
    awaits_write_ = !is_last_save_begun_;
    is_ending_job_ = ends_job && awaits_write_;
    if (std::exchange(is_last_save_begun_, false)) driver_.await_before_exit(true);
  }

  void save_without_generation(const save_request& request) override { emergency_.save(request); }
  void save_without_records() override { emergency_.save_without_records(); }

  bool is_due(const generation_context& gen) const {
    return schedule_.is_due(gen.step() + 1, gen.ranks().is_coordinator());
  }

  /// Once for each save whose receipts the coordinator has not seen come together, as after a link
  /// of the tree has broken. A save beyond the present step has been abandoned.
  bool may_lack_manifest(const generation_state& gen) {
    const auto at = writer_.newest();
    return std::exchange(last_checked_, at) != at && gen.view.is_coordinator() &&
           at.step < gen.step() && gen.view.size > 1 && !receipts_->has_merged(at);
  }

  /// Whether this step's verdict has let a process in, which the ranks may be unable to heal.
  bool join_needs_checkpoint(const generation_state& gen) const {
    if (job_->saves.snapshots != nullptr || gen.is_state_replicated()) return false;
    const auto end = gen.link->end();
    return end && end->kind == fault_kind::none && has_anything_to_save(gen);
  }

  bool has_anything_to_save(const generation_state& gen) const {
    return gen.step() > 0 && (setup_.checkpoint_at_finish || schedule_.every() > 0);
  }

  std::function<void(const checkpoint_info&)> on_durable() const {
    return [store = job_->stores.checkpoints, abandoned = abandoned_generation_,
            tell = setup_.on_durable](const checkpoint_info& saved) {
      if (history::of(store).abandons(saved.at)) {
        *abandoned = saved.at.generation;
      } else if (tell) {
        tell(saved);
      }
    };
  }

  /// How often the run has had to repeat steps since a checkpoint. Only a coordinator that tunes
  /// the interval asks.
  int count_losses(const generation_state& gen, restored_from source) const try {
    if (!setup_.tune_checkpoints || !gen.view.is_coordinator()) return 0;
    const bool is_stored =
        source == restored_from::checkpoint || source == restored_from::initial_values;
    if (is_stored && last_logged_step(job_->stores.run).value_or(version{}).step > gen.step()) {
      job_->markers.add(fmt::format("loss-{}", gen.number()));
    }
    return static_cast<int>(run_markers::with_prefix(job_->markers.all(), "loss-").size());
  } catch (const storage_error&) {
    return 0;
  }

  job_context* job_;
  checkpointing_options setup_;
  /// One that was taken for stopped and rolled back, as a suspended job can be.
  std::shared_ptr<std::atomic<std::int64_t>> abandoned_generation_ =
      std::make_shared<std::atomic<std::int64_t>>();
  std::shared_ptr<receipt_tree> receipts_ =
      std::make_shared<receipt_tree>(job_->rpc, job_->rules.heartbeat_timeout);
  registration receipt_service_ = receipts_->serve();
  saver writer_;
  save_driver driver_{*job_, writer_};
  emergency_save emergency_{*job_, writer_};
  save_schedule schedule_{setup_};
  lag_watch lag_;
  version loaded_{};  ///< The checkpoint that this generation was restored from, if it was.
  version last_checked_{};
  bool is_last_save_begun_ = false;
  bool is_ending_job_ = false;
  bool is_saving_for_join_ = false;
  bool awaits_write_ = false;  ///< The last step is in no checkpoint but the one being written.
};

}  // namespace stint::detail

namespace stint::components {

component_list checkpointing(const checkpointing_options& setup) {
  return detail::builtin<detail::checkpointing_component>(detail::hook_order::checkpointing, setup);
}

}  // namespace stint::components
