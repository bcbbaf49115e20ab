#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/detail/policy/history.hpp>
#include <stint/checkpoint/detail/save/saver.hpp>
#include <stint/elastic/detail/membership/messages.hpp>
#include <stint/elastic/detail/snapshot/flush.hpp>
#include <stint/elastic/detail/snapshot/writer.hpp>

namespace stint::detail {

/// Saves what this process has while the job has too few ranks to go on.
class emergency_save {
 public:
  emergency_save(any_store run, saver& checkpoints, snapshot_writer& snapshots,
                 const shared_memory_pool& memory, event_sink on_event)
      : run_{std::move(run)},
        checkpoints_{&checkpoints},
        snapshots_{&snapshots},
        memory_{&memory},
        on_event_{std::move(on_event)} {}

  /// At a generation's first step. With snapshots, the live state is not needed.
  void track(const state_contents& whole, const mesh& ranks, bool has_snapshots) {
    whole_ = has_snapshots ? nullptr : &whole;
    whole_lives_ = whole.lifetime.watch();
    ranks_ = ranks;
  }

  void carry_out(const save_request& order, process_id self) const try {
    const auto saved = list_checkpoints(run_);
    const auto newest = saved.empty() ? version{} : saved.back().at;
    snapshots_->await_secured();
    flush_snapshots(*memory_, run_, newest, on_event_);

    if (whole_ == nullptr || whole_lives_.expired() || whole_->blocks.empty()) return;
    if (std::ranges::count(order.holder_ids, self) == 0 ||
        whole_->at.generation != order.stepped_in)
      return;
    if (newest >= whole_->at || !std::ranges::all_of(whole_->blocks, &block::held)) return;
    if (history::of(run_).abandons(whole_->at)) return;
    // Under a name of its own, since a save of this step may have been cut short.
    checkpoints_->save(*whole_, ranks_, {order.generation, whole_->at.step}, order.holders);
    checkpoints_->await_copy();
  } catch (const storage_error& problem) {
    on_event_({"warning", order.generation, {{"cause", std::string{problem.what()}}}});
  }

  /// For survivors that cannot regroup because the run's records are gone. Each leaves its rank in
  /// the store, and the first that has waited for the others fixes the list of those who save.
  void carry_out_without_records(process_id self, seconds for_others, seconds for_writes) const {
    const auto at = whole_ != nullptr && !whole_lives_.expired() ? whole_->at : version{};
    const auto folder = fmt::format("survivors/{}", checkpoint_name(at));
    run_.replace(fmt::format("{}/{}", folder, ranks_.rank()), bytes_of(""));
    std::this_thread::sleep_for(for_others);
    std::vector<int> holders;
    for (const auto& name : run_.list(folder)) holders.push_back(std::stoi(name));
    std::ranges::sort(holders);
    run_.create(folder + ".json", bytes_of(write_json(holders)));
    holders = read_json<std::vector<int>>(read_text(run_, folder + ".json").value_or("[]"));
    const auto before = list_checkpoints(run_);
    const auto newest = before.empty() ? version{} : before.back().at;
    std::vector<process_id> ids(std::size_t(std::ranges::count(holders, ranks_.rank())), self);
    carry_out({at.generation + 1, at.generation, holders, std::move(ids)}, self);
    if (at == version{} || newest.step < at.step) await_checkpoint(run_, newest, for_writes);
  }

 private:
  any_store run_;
  saver* checkpoints_;
  snapshot_writer* snapshots_;
  const shared_memory_pool* memory_;
  event_sink on_event_;
  const state_contents* whole_ = nullptr;
  std::weak_ptr<const void> whole_lives_;
  mesh ranks_;
};

}  // namespace stint::detail
