#pragma once

#include <algorithm>
#include <optional>
#include <thread>

#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/detail/save/saver.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/checks/state_checks.hpp>

namespace stint::detail {

/// Begins saves, and sees the ones through that a job must not end without.
class save_driver {
 public:
  save_driver(job_context& job, saver& writer) : job_{&job}, writer_{&writer} {}

  /// Whether this generation has begun a save of its present step.
  bool has_begun(const generation_state& gen) const { return begun_ == name_for(gen); }

  /// It returns once the copy is queued, having waited for an earlier save.
  void begin(generation_state& gen) {
    require_memory_in_place(gen.state());
    begun_ = name_for(gen);
    writer_->save(gen.state(), gen.mesh(), begun_);
    add_late_changes(gen);
  }

  void add_late_changes(const generation_state& gen) const {
    if (!has_begun(gen) || !gen.view.is_coordinator()) return;
    ignoring_store_failure([&] {
      job_->late_changes.add_to_checkpoint(job_->stores.checkpoints, begun_, gen.state().at);
    });
  }

  /// Collective. It waits only briefly, since a store that stalls must not hold up the user's code.
  bool writers_become_idle(generation_state& gen) const {
    const auto due = deadline_after(job_->rules.heartbeat_timeout / 2);
    while (writer_->busy() && clock::now() < due) std::this_thread::sleep_for(seconds{0.002});
    return !gen.ranks().any("a save is under way", writer_->busy());
  }

  /// Collective. Waits for the saves under way, and then, if it `is_needed`, makes one try at a
  /// checkpoint of the present step.
  std::optional<failure> try_to_save(generation_state& gen, bool is_needed) {
    auto failed = on_all_ranks(gen.ranks(), "the last save", [&] { writer_->flush(); });
    if (!is_needed || is_durable(gen, failed)) return std::nullopt;
    if (!has_begun(gen)) {
      failed = on_all_ranks(gen.ranks(), "the last save", [&] {
        begin(gen);
        writer_->flush();
      });
      if (is_durable(gen, failed)) return std::nullopt;
    }
    return failed.value_or(
        failure{true, "all ranks have written their shards, but not all can be seen in " +
                          job_->stores.checkpoints.locate(checkpoints_folder)});
  }

  /// Collective. A store that is down is waited for, up to the regroup timeout, since the state is
  /// still alive. Each try is a new generation, which gives the checkpoint a new name.
  void save_durably(generation_state& gen, bool is_needed) {
    const auto failed = try_to_save(gen, is_needed);
    failures_ = failed ? failures_ + 1 : 0;
    if (!failed) return;
    const auto& rules = job_->rules;
    if (failures_ == 1) retries_end_ = deadline_after(rules.regroup_timeout);
    const auto problem = "the last step could not be saved: " + failed->cause;
    const bool may_wait = !failed->is_permanent && clock::now() < retries_end_;
    if (failures_ >= 3 && !may_wait) throw config_error{problem};
    job_->restarts.exempt(rules.regroup_timeout);
    std::this_thread::sleep_for(std::min({seconds{failures_}, seconds{30}, rules.hang_timeout}));
    throw regroup{problem};
  }

  /// For a process that an exception is ending. If its launcher may end all others as soon as it
  /// has, they get as long again as this rank took to write its part, and a little more.
  void await_before_exit(bool ends_job) const {
    const auto writing = time_taken([&] { writer_->drain(); });
    if (!ends_job || writer_->has_failed() || failures_ > 0) return;
    await_checkpoint(job_->stores.checkpoints, {begun_.generation, begun_.step - 1},
                     writing + job_->rules.heartbeat_timeout / 2);
  }

 private:
  static version name_for(const generation_state& gen) { return {gen.number(), gen.step()}; }

  /// Collective. A store that cannot tell adds to `failed`.
  bool is_durable(generation_state& gen, std::optional<failure>& failed) const {
    const auto at = gen.state().at;
    bool found = false;
    failed = std::max(failed, on_all_ranks(gen.ranks(), "the checkpoints", [&] {
                        if (!gen.ranks().is_coordinator()) return;
                        found = std::ranges::any_of(
                            list_checkpoints(job_->stores.checkpoints), [&](const auto& each) {
                              return each.at.step == at.step && each.at.generation >= at.generation;
                            });
                      }));
    return gen.ranks().broadcast("the last step is durable", found);
  }

  job_context* job_;
  saver* writer_;
  version begun_{};
  int failures_ = 0;  ///< In a row, of `save_durably`.
  instant retries_end_;
};

}  // namespace stint::detail
