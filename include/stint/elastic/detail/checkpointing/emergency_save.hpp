#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/detail/save/saver.hpp>
#include <stint/elastic/detail/builtin_component.hpp>

namespace stint::detail {

/// Saves what this process has while the job has too few ranks to form a generation.
class emergency_save {
 public:
  emergency_save(job_context& job, saver& writer) : job_{&job}, writer_{&writer} {}

  /// At a generation's first step. With snapshots, the live state is not needed.
  void track(const generation_state& gen) {
    state_ = job_->saves.takes_snapshots() ? nullptr : &gen.state();
    state_lifetime_ = gen.state().lifetime.watch();
    mesh_ = gen.mesh();
  }

  void save(const save_request& request) const try {
    const auto newest = newest_checkpoint();
    if (auto* snapshots = job_->saves.snapshots) snapshots->write_to_store(newest);

    const auto at = live_version();
    if (at == version{} || at.generation != request.stepped_in || newest >= at) return;
    if (std::ranges::count(request.holder_ids, job_->rpc.self().id) == 0) return;
    if (state_->blocks.empty() || !state_->blocks.is_all_held()) return;
    if (history::of(store()).abandons(at)) return;
    // Under a name of its own, since a save of this step may have been cut short.
    writer_->save(*state_, mesh_, {request.generation, at.step}, request.holders);
    writer_->await_copy();
  } catch (const storage_error& problem) {
    job_->events->record({"warning", request.generation, {{"cause", std::string{problem.what()}}}});
  }

  /// Without the run's records nobody can say who has survived. So each survivor leaves its rank in
  /// the store, and the first that has waited for the others fixes the list of those who save.
  void save_without_records() const {
    const auto at = live_version();
    const auto folder = fmt::format("survivors/{}", checkpoint_name(at));
    store().replace(fmt::format("{}/{}", folder, mesh_.rank()), bytes_of(""));
    std::this_thread::sleep_for(job_->rules.heartbeat_timeout / 2);
    std::vector<int> holders;
    for (const auto& rank : store().list(folder)) holders.push_back(std::stoi(rank));
    std::ranges::sort(holders);
    store().create(folder + ".json", bytes_of(write_json(holders)));
    holders = read_json<std::vector<int>>(read_text(store(), folder + ".json").value_or("[]"));

    const auto newest = newest_checkpoint();
    save_request request{at.generation + 1, at.generation, holders};
    if (std::ranges::count(holders, mesh_.rank()) > 0) request.holder_ids = {job_->rpc.self().id};
    save(request);
    if (at == version{} || newest.step < at.step) {
      await_checkpoint(store(), newest, job_->rules.hang_timeout);
    }
  }

 private:
  const any_store& store() const { return job_->stores.checkpoints; }

  version live_version() const {
    return state_ != nullptr && !state_lifetime_.expired() ? state_->at : version{};
  }

  version newest_checkpoint() const {
    const auto saved = list_checkpoints(store());
    return saved.empty() ? version{} : saved.back().at;
  }

  job_context* job_;
  saver* writer_;
  const state_contents* state_ = nullptr;
  std::weak_ptr<const void> state_lifetime_;
  mesh mesh_;
};

}  // namespace stint::detail
