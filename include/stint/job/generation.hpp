#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include <stint/job/detail/session.hpp>

namespace stint {

template <communicator Communicator>
class job;

/// One agreed membership, with its mesh and communicators.
///
/// Any call may throw `regroup`: drop the generation and join again. The state, its tensors and the
/// buffers of collectives must outlive the generation, which stops using them when it is destroyed.
template <communicator Communicator>
class generation {
  using device_type = typename Communicator::device_type;
  using stream = stream_of<Communicator>;

 public:
  std::int64_t number() const { return term_->number(); }
  const stint::mesh& mesh() const { return term_->ranks(); }

  /// True on the one rank that logs. It changes less often than rank 0 does, so print from it.
  bool is_coordinator() const { return term_->is_coordinator(); }

  Communicator& world() { return groups_->at(""); }

  /// The ranks that differ from this one only on that axis, in the axis's order.
  Communicator& group(const std::string& axis) {
    return mesh().along(axis).count == mesh().size() ? world() : groups_->at(axis);
  }

  /// Gives every rank the newest state that can be pieced together: from its own memory, from
  /// peers, or from a checkpoint. Collective, and the first thing to do in a generation. Work that
  /// writes the state outside `commit` must have completed.
  ///
  /// With none of those, the run starts from the values that the state was given. `initialise`
  /// sets them instead, and so lets a rank start over that had already trained.
  restored_from restore(state& whole, const std::function<void()>& initialise = {}) {
    return guarded([&] { return term_->restore(detail::state_access::of(whole), initialise); });
  }

  /// The number of steps committed so far.
  std::int64_t step() const { return term_->step(); }

  /// The loop's condition: whether `step()` is below `total`. If the generation is over it throws
  /// here, before a step is computed in vain.
  bool steps_remain(std::int64_t total) {
    guarded([&] { term_->throw_if_ended(); });
    return step() < total;
  }

  /// Waits for the step's collectives and for `on`, votes, and calls `update`, which changes the
  /// state from this thread or on `on`, and does not communicate.
  ///
  /// It returns on every survivor or throws `regroup` on every survivor, having changed nothing.
  /// The result is false if a rank asked to skip the step. If `update` throws, this rank's state
  /// counts as lost.
  bool commit(stream& on, const std::function<void()>& update, const step_report& report = {}) {
    return guarded([&] {
      for (auto& [axis, each] : *groups_) each.wait();
      on.synchronize();  // A reducer may still be unpacking its sums.
      const auto update_then_order_copies = [&] {
        update();
        copier_->follow(on);
      };
      return term_->commit(update_then_order_copies, report);
    });
  }

  /// Logs an event of the user's, such as `validation`. Every rank may call; it is logged once.
  void record(std::string name, std::map<std::string, event::value> fields) {
    term_->record({std::move(name), number(), std::move(fields)});
  }

  /// Makes the last step durable and completes the job. Collective.
  void finish() {
    guarded([&] {
      for (auto& [axis, each] : *groups_) each.wait();
      term_->finish();
    });
  }

  generation(generation&&) noexcept = default;

  generation& operator=(generation&& other) noexcept {
    std::swap(term_, other.term_);
    std::swap(copier_, other.copier_);
    std::swap(groups_, other.groups_);
    return *this;
  }

  ~generation() {
    if (groups_) abort_all();
  }

 private:
  friend job<Communicator>;

  generation(std::unique_ptr<detail::term> term, const device_type& where,
             std::shared_ptr<detail::device_copier<device_type>> copier)
      : term_{std::move(term)}, copier_{std::move(copier)} {
    guarded([&] {
      groups_->try_emplace("", term_->rendezvous(), where);
      for (const auto& [name, size] : mesh().axes()) {
        if (size == mesh().size()) continue;
        const int color = mesh().across_others({name}).index;
        groups_->try_emplace(name, world().split(color, mesh().along(name).index));
      }
    });
  }

  /// All at once, since one communicator's abort can wait for another's.
  void abort_all() noexcept {
    for (auto& [axis, each] : *groups_) each.abort();
  }

  template <class Action>
  auto guarded(Action action) {
    try {
      return action();
    } catch (const std::exception& problem) {
      term_->abandon(problem.what());
      abort_all();
      for (auto& [axis, each] : *groups_) settle(each);
      throw;
    }
  }

  static void settle(Communicator& aborted) try {
    aborted.wait();
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): the first failure is on its way up.
  }

  using group_map = std::map<std::string, Communicator>;

  std::unique_ptr<detail::term> term_;
  std::shared_ptr<detail::device_copier<device_type>> copier_;
  std::unique_ptr<group_map> groups_ = std::make_unique<group_map>();
};

}  // namespace stint
