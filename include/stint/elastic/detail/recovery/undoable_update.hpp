#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/load/mismatch.hpp>
#include <stint/elastic/communicating.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/checks/state_watch.hpp>
#include <stint/elastic/detail/recovery/undo_log.hpp>

namespace stint::detail {

/// Runs a communicating update ahead of the step's vote, and refuses one that the `undo` log could
/// not take back. The state then counts as lost.
struct undoable_update {
  generation_state& gen;
  undo_log& undo;
  const step_calls& calls;
  tensor_samples& samples;

  /// A first `vote` says whether the step is skipped, and that its collectives have succeeded on
  /// all ranks. `wait` is for the update's collectives and its stream. Gives the update's time,
  /// which counts as the next step's work, as a plain update's does.
  seconds run(const communicating& early, const step_vote& mine,
              const std::function<step_vote(step_vote&)>& vote,
              const std::function<void()>& wait) const {
    undo.record(gen.state(), early.overwrites);
    step_vote first{gen.view.rank()};
    first.raise(step_vote::skip, mine.is_raised(step_vote::skip));
    const bool is_skipped = vote(first).is_raised(step_vote::skip);
    gen.job->device->synchronize();
    if (is_skipped) return {};

    const auto begun = clock::now();
    undo.begin();
    early.update();
    if (!undo.fits_state())
      refuse("has added or removed a tensor", "do that before `restore`, or in `then`");
    const bool names_tensors = !early.overwrites.empty();
    if (names_tensors) require_named(written_by_collectives());
    wait();
    gen.traffic.check();
    if (names_tensors && !state_watch::has_seen_change(mine)) require_named(changed());
    undo.await_verdict();
    return elapsed_since(begun);
  }

 private:
  std::vector<std::string> written_by_collectives() const {
    std::vector<std::string> names;
    if (!std::has_single_bit(static_cast<std::uint64_t>(gen.steps_made + 1))) return names;
    for (const auto& each : gen.state().blocks) {
      if (!each.on_host && calls.has_written({each.data, each.bytes()})) names.push_back(each.name);
    }
    return names;
  }

  std::vector<std::string> changed() const {
    auto& blocks = gen.state().blocks;
    blocks.hold_all();  // The samples compare only what is held.
    const scope_exit release{[&] { blocks.hold_none(); }};
    const auto names = samples.changed();
    return {names.begin(), names.end()};
  }

  void require_named(std::vector<std::string> names) const {
    std::erase_if(names, [&](const std::string& name) { return undo.covers(name); });
    if (names.empty()) return;
    refuse("has changed " + name_some(names), "add that to `overwrites`, or change it in `then`");
  }

  [[noreturn]] void refuse(const std::string& deed, const std::string& remedy) const {
    undo.forget();
    throw config_error{"a communicating update " + deed + ", which a fault could not undo; " +
                       remedy};
  }
};

}  // namespace stint::detail
