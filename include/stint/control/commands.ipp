#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <stint/checkpoint/detail/load/upgrade.hpp>
#include <stint/control/commands.hpp>
#include <stint/control/detail/command.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/recovery/restore_attempt.hpp>
#include <stint/health/detail/quarantine.hpp>

namespace stint::detail {

/// Takes operators' commands, and carries them out between two steps.
///
/// A command rides on the commit vote of the rank that it was sent to. That rank, its *executor*,
/// does what needs a store, and tells the rest.
class command_component final : public builtin_component, public rollback_service {
  using stage = command_status::stage;

 public:
  static constexpr auto name = "commands";

  explicit command_component(job_context& job)
      : job_{&job}, service_{job.rpc.serve(rpc_service::commands, [this](std::string_view request) {
          return pack(submit(unpack<command>(request)));
        })} {}

  /// A stop holds for the replacements of its launch's processes, and not for a later launch.
  void before_restore(restore_attempt& restore) override {
    queue_.reopen();
    saving_.reset();
    if (std::ranges::count(restore.markers, stops) == 0) return;
    const auto is_stopped = [&] { return job_->markers.has(stop_marker()); };
    if (from_coordinator(restore.gen.ranks(), "an earlier stop", is_stopped))
      job_->stop(stop_reason::stopped);
  }

  void before_vote(generation_context& /*gen*/, const step_report& /*report*/,
                   step_vote& mine) override {
    const auto given = queue_.propose();
    if (!given) return;
    mine.raise(proposal + pack(*given));
    mine.raise(given->kind == command_kind::save ? step_vote::save : save_policy::may_depart);
  }

  void after_update(generation_context& context, const committed_step& step) override {
    auto& gen = generation_state::of(context);
    if (saving_ && !step.vote.is_raised(save_policy::writer_is_busy)) {
      report_save(step.vote.is_raised(save_policy::write_has_failed));
    }
    // Of several commands, one is taken.
    const auto& answers = step.vote.raw().answers;
    const auto chosen = answers.lower_bound(proposal);
    if (chosen == answers.end() || !chosen->first.starts_with(proposal)) return;
    is_executor_ = chosen->second.front() == gen.view.rank();
    const auto section = gen.saving_section("a command");
    execute(gen, unpack<command>(chosen->first.substr(std::string_view{proposal}.size())),
            step.vote);
  }

  /// All writes have ended by now.
  void finish(generation_context& gen) override {
    if (!saving_ || !queue_.knows(saving_->id)) return;
    const auto id = saving_->id;
    try {
      report_save(!is_complete(job_->stores.checkpoints, {gen.number(), saving_->step}));
    } catch (const storage_error& problem) {
      throw regroup{problem.what()};
    }
    queue_.await_delivery(id);
  }

  std::string roll_back(generation_state& gen, std::int64_t step, flat_range skip) override {
    if (gen.ranks().distinct("a rollback", std::pair{step, skip}).size() > 1) {
      return "the ranks have asked for different rollbacks";
    }
    is_executor_ = gen.view.is_coordinator();
    return roll_back(
        gen, {.kind = command_kind::roll_back, .by = "the program", .step = step, .skip = skip});
  }

 private:
  static constexpr const char* proposal = "stint: command ";
  static constexpr const char* stops = "stopped";

  std::string stop_marker() const {
    return key_below(stops, "launch-" + run_markers::escaped(job_->self.launch_id));
  }

  command_status submit(const command& given) {
    const bool needs_checkpoints =
        given.kind == command_kind::save || given.kind == command_kind::roll_back;
    if (needs_checkpoints && job_->saves.checkpoints == nullptr) {
      return {stage::refused, 0, "the job has no checkpointing component"};
    }
    return queue_.submit(given);
  }

  void execute(generation_state& gen, const command& given, const step_vote& vote) {
    switch (given.kind) {
      case command_kind::save:
        if (!save_policy::begins_save(vote)) return queue_.report(given.id, {stage::waiting});
        saving_ = {.id = given.id, .step = gen.step()};
        return report(gen, "save", given, {stage::under_way, gen.step()});
      case command_kind::stop:
        job_->stop(stop_reason::stopped);
        // Each host's launcher has an id of its own, and any of them may bring the next
        // coordinator.
        if (!job_->self.launch_id.empty() && (is_executor_ || job_->self.local_rank == 0)) {
          ignoring_store_failure([&] { job_->markers.add(stop_marker()); });
        }
        return report(gen, "stop", given, {stage::done, gen.step()});
      case command_kind::evict:
        if (save_policy::takes_snapshot(vote)) evict(gen, given, vote);
        return;
      case command_kind::roll_back:
        if (roll_back(gen, given).empty()) job_->restarts.rewind();
        return;
    }
  }

  void report(const generation_state& gen, const char* what, const command& given,
              command_status status) {
    if (!is_executor_) return;
    auto news = command_event(what, given, gen.number(), status.step);
    if (!status.cause.empty()) news.fields["refused"] = status.cause;
    job_->events->record(news);
    job_->events->flush();
    queue_.report(given.id, std::move(status));
  }

  void report_save(bool has_failed) {
    const auto save = *std::exchange(saving_, std::nullopt);
    queue_.report(save.id, {has_failed ? stage::failed : stage::done, save.step,
                            "the event log has the cause"});
  }

  /// The executor makes `change`, and if that works the generation ends in order, without this
  /// process if it `leaves`. Gives the refusal.
  std::string end_after(generation_state& gen, const char* what, const command& given,
                        std::int64_t step, bool leaves, const std::function<void()>& change) {
    const auto refusal = is_executor_ ? failure_of(change).value_or(failure{}).cause : "";
    report(gen, what, given, {refusal.empty() ? stage::done : stage::refused, step, refusal});
    if (is_executor_ && refusal.empty() && given.id != 0) {
      ignoring_store_failure(
          [&] { job_->markers.add(receipt_marker(given), std::to_string(step)); });
    }
    queue_.await_delivery(given.id);
    auto agreed = gen.ranks().max("a command's outcome", refusal);
    if (agreed.empty()) gen.link->end_in_order(leaves);
    return agreed;
  }

  void evict(generation_state& gen, const command& given, const step_vote& vote) {
    job_->saves.await_snapshot();
    const bool leaves = given.host == job_->self.host();
    const auto nodes = gen.ranks().distinct("the evicted node", leaves ? job_->self.node : "");
    const bool does_any_stay = std::ranges::count(nodes, "") > 0;
    if (does_any_stay) job_->saves.prepare_for({1, true, gen.is_state_replicated()}, gen, vote);
    const auto refusal = end_after(gen, "evict", given, gen.step(), leaves, [&] {
      if (!does_any_stay)
        throw config_error{"all ranks are on " + given.host + "; stop the job instead"};
      quarantine{job_->markers}.add(nodes.size() > 1 ? std::ranges::max(nodes) : given.host);
    });
    if (refusal.empty() && leaves) job_->fatal->leave(gen.number(), "its host has been evicted");
  }

  std::string roll_back(generation_state& gen, const command& given) {
    auto* checkpoints = job_->saves.checkpoints;
    if (checkpoints == nullptr) return "the job has no checkpointing component";
    // No save may be under way, or its retention could delete the checkpoint.
    auto failed =
        on_all_ranks(gen.ranks(), "the saves under way", [&] { checkpoints->await_writes(); });
    rollback_point point;
    if (!failed)
      failed = on_all_ranks(gen.ranks(), "a rollback's plan", [&] {
        if (is_executor_) point = plan(gen, given);
      });
    if (!failed) failed = verify(gen.ranks(), is_executor_ ? checkpoint_key(point.to) : "");
    return end_after(gen, "rollback", given, given.step, false, [&] {
      if (failed) throw error{failed->cause};
      job_->timeline.roll_back(point);
    });
  }

  /// Throws unless the checkpoint fits this program, as far as one rank can tell without a shard.
  rollback_point plan(const generation_state& gen, const command& given) const {
    const auto& store = job_->stores.checkpoints;
    job_->timeline.reload();
    auto point = plan_rollback(store, job_->timeline.rollbacks(), gen.number(), given.step,
                               given.skip, given.id != 0);
    const stored_checkpoint stored{store, checkpoint_key(point.to)};
    const auto& whole = gen.state();
    auto allowed = job_->allowed;
    require_own(stored.contents(), stored.path(), job_->rules.fingerprint, allowed);
    require_same_data(stored.contents(), "checkpoint " + stored.path(), whole, allowed);
    allowed.dropped_tensors = {"*"};  // Other ranks may have tensors that this one lacks.
    [[maybe_unused]] const upgrade must_fit{stored, whole.blocks, &whole.names, allowed};
    return point;
  }

  /// Reads every byte of the checkpoint that the executor names, each rank some of its files. A
  /// rollback to a damaged one would give up all that are sound.
  std::optional<failure> verify(control_group& ranks, const std::string& executors_key) const {
    const auto key = ranks.max("a rollback's checkpoint", executors_key);
    return on_all_ranks(ranks, "a rollback's checkpoint is sound", [&] {
      const stored_checkpoint stored{job_->stores.checkpoints, key};
      const auto [begin, end] =
          position{ranks.rank(), ranks.size()}.share_of(stored.contents().writers());
      for (auto writer = begin; writer < end; ++writer)
        stored.shard(static_cast<int>(writer)).verify();
    });
  }

  job_context* job_;
  command_queue queue_;
  bool is_executor_ = false;
  std::optional<command> saving_;  ///< With the step that is being saved.
  registration service_;
};

}  // namespace stint::detail

namespace stint::components {

component_list commands() {
  return detail::builtin<detail::command_component>(detail::hook_order::commands);
}

}  // namespace stint::components
