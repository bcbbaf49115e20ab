#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/detail/history.hpp>
#include <stint/checkpoint/detail/saver.hpp>
#include <stint/elastic/detail/messages.hpp>
#include <stint/elastic/detail/salvage.hpp>
#include <stint/elastic/detail/snapshotter.hpp>

namespace stint::detail {

/// Saves what this process has while the job has too few ranks to go on.
class salvager {
 public:
  salvager(any_store run, saver& checkpoints, snapshotter& snapshots, const vault& memory,
           event_sink on_event)
      : run_{std::move(run)},
        checkpoints_{&checkpoints},
        snapshots_{&snapshots},
        memory_{&memory},
        on_event_{std::move(on_event)} {}

  /// At a generation's first step. With snapshots, the live state is not needed.
  void track(const state_contents& whole, const mesh& ranks, bool has_snapshots) {
    whole_ = has_snapshots ? nullptr : &whole;
    whole_lives_ = whole.lifeline.watch();
    ranks_ = ranks;
  }

  void carry_out(const salvage& order, process_id self) const try {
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

 private:
  any_store run_;
  saver* checkpoints_;
  snapshotter* snapshots_;
  const vault* memory_;
  event_sink on_event_;
  const state_contents* whole_ = nullptr;
  std::weak_ptr<const void> whole_lives_;
  mesh ranks_;
};

}  // namespace stint::detail
