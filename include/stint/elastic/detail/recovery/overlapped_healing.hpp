#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/mesh.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/control_group.hpp>
#include <stint/elastic/rules.hpp>

namespace stint::detail {

/// What a process has seen of its program's steps.
struct batch_division {
  std::string axis{};  ///< That of `generation::batch_share`. Empty if it is never called.
  seconds last_step{};
};

/// Lets the ranks that hold the state compute a generation's first step while the others are
/// healed. The state stands still until that step's commit, so it can be copied meanwhile. A
/// replica that is being healed gets no share of that step's batch, and so catches up in time.
class overlapped_healing {
 public:
  /// Collective. Whether to overlap, which needs every rank's consent. This rank gives its own if
  /// it `may`, and if the `copying` would take longer than the further work on the batch. The
  /// others must make a world that the `rules` accept, or else their shares may not fit them.
  bool agree(control_group& ranks, const membership_rules& rules, const mesh& world,
             const batch_division& batch, bool is_healed, bool may, seconds copying) {
    if (batch.axis.empty()) return false;
    const auto own = world.along(batch.axis);
    auto idle = ranks.distinct("the replicas to heal", is_healed ? own.index : -1);
    std::erase(idle, -1);
    const auto busy = own.count - static_cast<int>(idle.size());
    const bool pays = copying * own.count > batch.last_step * std::ssize(idle);
    const int working = world.size() / own.count * busy;
    const bool fits =
        working >= rules.min_ranks && (!rules.legal_size || rules.legal_size(working));
    if (!ranks.all("healing can overlap a step", may && fits && pays)) return false;

    const auto before = std::ranges::count_if(idle, [&](int each) { return each < own.index; });
    const bool is_idle = std::ranges::count(idle, own.index) > 0;
    share_.emplace(batch.axis, position{is_idle ? busy : own.index - int(before), busy});
    is_under_way_ = true;
    return true;
  }

  /// On a rank that is healed: what fetches its state.
  void defer(std::function<void()> fetch) { fetch_ = std::move(fetch); }

  bool is_under_way() const { return is_under_way_; }
  /// Whether the shares of the generation's first step are other than usual.
  bool changes_first_shares() const { return share_.has_value(); }
  /// Whether this rank's tensors have yet to arrive.
  bool is_awaited() const { return fetch_ != nullptr; }

  /// Call once the restore has no further agreement to make. Only a rank that is healed waits.
  void fetch(state_contents& whole) {
    if (!fetch_) return;
    std::exchange(fetch_, nullptr)();
    whole.recall_small_values();
  }

  /// Collective, before anything changes the state. A receive that a peer has aborted can seem to
  /// succeed, so a healed rank holds nothing until then.
  void complete(control_group& ranks, state_contents& whole) {
    if (!std::exchange(is_under_way_, false)) return;
    ranks.barrier("the end of the healing");
    whole.blocks.hold_all();
  }

  /// This rank's place in the first step.
  position first_share(const mesh& world, const std::string& axis) const {
    return share_ && share_->first == axis ? share_->second : world.along(axis);
  }

 private:
  std::optional<std::pair<std::string, position>> share_;  ///< With its axis.
  std::function<void()> fetch_;
  bool is_under_way_ = false;
};

}  // namespace stint::detail
