#pragma once

#include <concepts>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/device/cpu.hpp>
#include <stint/elastic/detail/groups/device_context.hpp>
#include <stint/elastic/detail/groups/group_plan.hpp>
#include <stint/elastic/detail/groups/group_set.hpp>
#include <stint/elastic/detail/topology_gather.hpp>
#include <stint/job/detail/generation_impl.hpp>
#include <stint/metrics/detail/reserved_names.hpp>

namespace stint {

template <communicator Communicator>
class job;

/// One agreed membership, with its mesh and communicators.
///
/// Any call may throw `regroup`: drop the generation and join again. The state, its tensors and the
/// buffers of collectives must outlive the generation, which stops using them when it is destroyed.
/// If an exception of the program's destroys it, this rank saves its part of the last step.
template <communicator Communicator>
class generation {
  using device_type = typename Communicator::device_type;
  using stream = stream_of<Communicator>;

 public:
  std::int64_t number() const { return impl_->context().number(); }
  const stint::mesh& mesh() const { return impl_->context().mesh(); }

  /// True on the one rank that logs. It changes less often than rank 0 does, so print from it.
  bool is_coordinator() const { return impl_->context().ranks().is_coordinator(); }

  /// The members' hosts, each as its own processes have found it. Collective, and the same on all.
  topology::cluster cluster() {
    return guarded(
        [&] { return detail::gather_topology(impl_->context().ranks(), impl_->machine()); });
  }

  Communicator& world() { return groups_->world(); }

  /// The ranks that differ from this one only on that axis, in the axis's order.
  Communicator& group(const std::string& axis) {
    auto* made = axis.empty() ? nullptr : groups_->find(axis);
    return made != nullptr ? *made : group({axis});
  }

  /// The same on several axes of one mesh. A generation's first call for them is collective.
  Communicator& group(std::initializer_list<std::string> axes) { return group(std::vector(axes)); }
  Communicator& group(const std::vector<std::string>& axes) {
    const auto plan = detail::group_over(mesh(), axes);
    if (auto* made = groups_->find(plan.name)) return *made;
    return plan.place.count == mesh().size() ? world() : split(plan, {});
  }

  /// The `chosen` ranks in their order, or this rank alone if it is not one of them. The first call
  /// for a name in a generation is collective over the world, and can make many disjoint groups.
  Communicator& group(const std::string& name, const std::vector<int>& chosen,
                      const group_settings& settings = {}) {
    const auto plan = detail::group_of(mesh(), name, chosen, settings);
    auto* made = groups_->find(name, chosen);
    return made != nullptr ? *made : split(plan, chosen);
  }

  /// The same, but only the `chosen` ranks call. The host backend alone has it.
  Communicator& group_among(const std::string& name, const std::vector<int>& chosen)
    requires requires(Communicator all) { all.split_among(chosen); }
  {
    const auto plan = detail::group_of(mesh(), name, chosen);
    if (auto* made = groups_->find(name, chosen)) return *made;
    const auto make = [&] { add_group(plan, world().split_among(chosen)); };
    guarded([&] { impl_->groups().await_members(plan, make); });
    return *groups_->find(name);
  }

  /// Ties other communication to this generation: its fault ends the generation, no step commits
  /// while it is unhealthy, and it is aborted together with the communicators.
  [[nodiscard]] registration watch(foreign_traffic traffic) {
    if constexpr (requires { device_->device.make_current(); }) {
      // Both run on the library's threads, where a CUDA call would otherwise go to GPU 0.
      const auto on_own_gpu = [&](auto& hook) {
        if (hook) hook = [gpu = device_->device, hook] { return gpu.make_current(), hook(); };
      };
      on_own_gpu(traffic.check);
      on_own_gpu(traffic.abort);
    }
    return impl_->watch(std::move(traffic));
  }

  /// Declares that this rank is at something long, such as compiling or evaluating. Until the
  /// registration ends or `limit` passes, no rank counts as hung. It need not be collective. If no
  /// commit lies within it, it gets a line in the ledger.
  [[nodiscard]] registration section(const std::string& name, seconds limit) {
    return impl_->timed_section(name, limit);
  }

  /// Gives every rank the newest state that can be pieced together: from its own memory, from
  /// peers, from snapshots or from a checkpoint. Collective, and the first thing to do in a
  /// generation. Work that writes the state outside `commit`, as `initialise` does, must have
  /// completed.
  ///
  /// With none of those, the run starts from the values that the state was given. `initialise`
  /// sets them instead, and so lets a rank start over that had already trained.
  restored_from restore(state& whole, const std::function<void()>& initialise = {}) {
    return guarded([&] {
      detail::direct_fetch between_devices;
      if constexpr (!std::same_as<device_type, cpu>)
        between_devices = detail::relay(world(), device_->copier->side_stream());
      return impl_->restore(detail::state_access::of(whole), initialise, between_devices);
    });
  }

  /// The number of steps committed so far.
  std::int64_t step() const { return impl_->context().step(); }

  /// The loop's condition: whether `step()` is below `total`, and the job is not stopping. If the
  /// generation is over it throws here, before a step is computed in vain. The commit of step
  /// `total` begins the last checkpoint, so that a fault in the code after the loop loses nothing.
  bool steps_remain(std::int64_t total) {
    return guarded([&] { return impl_->steps_remain(total); });
  }

  /// Throws `regroup` if the generation is over. Call it between a step's micro-batches, so that a
  /// fault does not cost the rest of the step. It waits for nothing.
  void throw_if_over() {
    guarded([&] { impl_->throw_if_over(); });
  }

  /// This rank's place among those that share this step's batch. It is `mesh().along(axis)`, but
  /// for a step in which replicas are being healed: those get an empty share, and nobody waits.
  position batch_share(const std::string& axis = "data") { return impl_->batch_share(axis); }

  /// Whether an operator or the scheduler has told the job to stop. It changes in a `commit`, on
  /// all ranks alike.
  bool is_stopping() const { return impl_->is_stopping(); }

  /// Whether it was the scheduler, so that there is little time until `finish`.
  bool is_preempted() const { return impl_->is_preempted(); }

  /// Has the next commit compare `result` with that of the ranks that hold the same part of the
  /// model. Let them all compute it from one micro-batch, with kernels that are deterministic. It
  /// waits for `on`. If they differ the job rolls back, and evicts a host that is wrong again.
  void cross_check(const_view result, stream& on) {
    guarded([&] {
      groups_->wait(on);
      impl_->cross_check(result);
    });
  }

  /// Collective, when a step's summed gradient is not finite. `is_finite` computes the gradient of
  /// one share of that step's batch on this replica alone. A rank that fails where another does not
  /// has to leave, and this throws `regroup`. True if nobody fails, once for each step: compute
  /// it again. Otherwise the batch is bad, so commit with `skip`.
  bool blame_non_finite(position share, const std::function<bool(position)>& is_finite) {
    return guarded([&] { return impl_->blame_non_finite(share, is_finite); });
  }

  /// The steps that `roll_back` can go to, oldest first. Collective.
  std::vector<std::int64_t> checkpoint_steps() {
    return guarded([&] { return impl_->checkpoint_steps(); });
  }

  /// Abandons all that came after that step's checkpoint, for good, and throws `regroup`. The next
  /// `restore` loads the checkpoint, and samplers then leave `skip` out of their order. Collective.
  /// If it throws `config_error` instead, nothing has changed and the generation goes on.
  [[noreturn]] void roll_back(std::int64_t step, flat_range skip = {}) {
    throw config_error{guarded([&] {
      groups_->wait();
      return impl_->roll_back(step, skip);
    })};
  }

  /// Waits for the step's collectives and for `on`, votes, and calls `update`, which changes the
  /// state from this thread or on `on`, and does not communicate.
  ///
  /// It returns on every survivor or throws `regroup` on every survivor, having changed nothing
  /// and with `on` idle. The result is false if a rank asked to skip the step, or gave a loss that
  /// is not finite. If `update` throws, this rank's state counts as lost. `report` is read after
  /// the wait, so work on the stream may fill it in.
  bool commit(stream& on, const std::function<void()>& update, const step_report& report) {
    return commit(on, nullptr, update, report, nullptr);
  }

  /// For a report that is written in the call. Its loss may name the buffer of an all-reduce that
  /// is still under way.
  bool commit(stream& on, const std::function<void()>& update, step_report&& report = {}) {
    return commit(on, nullptr, update, report, &report.loss);
  }

  /// The same promise for an update that communicates, at the cost of a copy and a second vote.
  bool commit(stream& on, const communicating& update, const step_report& report) {
    return commit(on, &update, update.then, report, nullptr);
  }
  bool commit(stream& on, const communicating& update, step_report&& report = {}) {
    return commit(on, &update, update.then, report, &report.loss);
  }

  /// `commit` in two halves, for a framework whose update cannot be a callback. It needs
  /// `options::restart_processes`. Update between them unless the first gives false. The update may
  /// communicate, since a fault in it sends the job back to its snapshots.
  bool begin_commit(stream& on, const step_report& report = {}) {
    return guarded([&] { return impl_->begin_commit(report, close_step(on, "commit")); });
  }
  void end_commit(stream& on, const step_report& report = {}) {
    guarded([&] {
      impl_->await_device([&] { groups_->wait(on); });
      device_->copier->follow(on);
      impl_->end_commit(report);
    });
  }

  /// Logs an event of the user's, such as `validation`. Any ranks may call; it is logged once.
  /// It is left out if a collective of this step has failed unnoticed, since its result is garbage.
  /// Throws `config_error` for a name that `docs/events.md` reserves.
  void record(std::string name, std::map<std::string, event::value> fields) {
    detail::require_unreserved({name, number(), fields});
    if constexpr (detail::recordable<Communicator>) {
      const bool is_in_handler = std::current_exception() != nullptr;
      if (!is_in_handler && impl_->calls_of_step().any() && groups_->has_idle_group_failed())
        return;
    }
    impl_->context().record(std::move(name), std::move(fields));
  }

  /// Makes the last step durable and completes the job. Collective. If the job is preempted, it
  /// then throws `preempted`.
  void finish() {
    guarded([&] {
      impl_->close_step("finish", [&] { groups_->wait(); });
      impl_->finish();
    });
    impl_->throw_if_preempted();
  }

  generation(generation&&) noexcept = default;

  generation& operator=(generation&& other) noexcept {
    std::swap(impl_, other.impl_);
    std::swap(device_, other.device_);
    std::swap(groups_, other.groups_);
    return *this;
  }

  ~generation() { close(/*is_unwinding=*/std::uncaught_exceptions() > 0); }

 private:
  friend job<Communicator>;

  generation(std::unique_ptr<detail::generation_impl> impl,
             std::shared_ptr<detail::device_context<Communicator>> device)
      : impl_{std::move(impl)}, device_{std::move(device)} {
    guarded([&] {
      const auto range = device_->copier->trace("stint: connect");
      const auto setup = impl_->rendezvous();
      connect_world(setup);
      record_calls(world(), {.place = {setup.rank, setup.size}});
      for (const auto& each : setup.splits)
        record_calls(groups_->add(each.name, world().split(each.color, each.place.index)), each);
    });
    device_->waits->forget();
    impl_->groups().probe_with(groups_->probe());
  }

  /// Unless the exception `ends_job`, the launcher will replace this process alone.
  void close(bool is_unwinding, bool ends_job = true) noexcept {
    if (!groups_) return;
    impl_->groups().probe_with({});
    detail::exception_from([&] {  // A fatal one has gone to the handler.
      impl_->leave();
      settle();
      if (is_unwinding) impl_->save_before_unwinding(ends_job);
      if constexpr (resizable<Communicator>) device_->predecessor = std::move(world());
    });
    groups_.reset();
  }

  bool commit(stream& on, const communicating* early, const std::function<void()>& update,
              const step_report& report, detail::traced_number* loss) try {
    return guarded([&] {
      const auto range = device_->copier->trace("stint: commit");
      const auto times = close_step(on, early != nullptr ? "a communicating commit" : "commit");
      if (loss != nullptr && impl_->calls_of_step().has_summed_into(loss->source()))
        loss->read_again();
      const auto update_then_order_copies = [&] {
        if (early == nullptr || update) update();
        device_->copier->follow(on);
      };
      const auto wait = [&] { groups_->wait(on); };
      return impl_->commit(early, wait, update_then_order_copies, report, times);
    });
  } catch (...) {
    guarded([&] { impl_->undo_commit([&] { on.synchronize(); }); });
    throw;
  }

  /// Waits for the step's work, and gives how its time on the stream was spent.
  std::optional<detail::stream_times> close_step(stream& on, const char* with) {
    impl_->close_step(with, [&] { groups_->wait(on); });
    const auto times = device_->waits->take(on);
    return detail::recordable<Communicator> ? times : std::nullopt;
  }

  Communicator& split(const planned_split& plan, const std::vector<int>& chosen) {
    const auto make = [&] { add_group(plan, groups_->split(plan)); };
    guarded([&] { impl_->groups().agree_on(plan, chosen, make); });
    return *groups_->find(plan.name);
  }

  void add_group(const planned_split& plan, Communicator made) {
    impl_->groups().probe_with({});
    record_calls(groups_->add(plan.name, std::move(made)), plan);
    impl_->groups().probe_with(groups_->probe());
  }

  void record_calls([[maybe_unused]] Communicator& made,
                    [[maybe_unused]] const planned_split& plan) {
    if constexpr (detail::recordable<Communicator>) {
      const auto mark = [waits = device_->waits, calls = &impl_->calls_of_step(),
                         label = impl_->groups().label_of(plan)](stream& on,
                                                                 detail::time_mark what) {
        waits->mark(on, what, label);
        if constexpr (std::same_as<device_type, cpu>)
          calls->await_last(on, what != detail::time_mark::wait_ends);
      };
      detail::call_hooks::attach(made, impl_->groups().recorder_for(plan), mark);
    }
  }

  void connect_world(const bootstrap& setup) try {
    if constexpr (resizable<Communicator>) {
      const auto took = detail::time_taken([&] {
        groups_->add("", setup, device_->device, std::exchange(device_->predecessor, std::nullopt));
      });
      impl_->announce(
          {"communicator", number(), {{"origin", world().origin()}, {"seconds", took.count()}}});
    } else {
      groups_->add("", setup, device_->device);
    }
    device_->has_connected = true;
  } catch (const config_error& refusal) {
    if (!device_->has_connected) throw;
    throw regroup{refusal.what()};  // This process has worked before, so a newcomer is at fault.
  }

  template <class Action>
  auto guarded(Action action) try {
    return action();
  } catch (...) {
    if (impl_->end_for_exception()) settle();
    throw;
  }

  /// Once the generation has ended, waits until nothing uses the user's memory.
  void settle() try {
    groups_->abort();
    impl_->settle();
  } catch (const fatal_error&) {
    impl_->end_for_exception();
    throw;
  }

  using group_set = detail::group_set<Communicator>;

  std::unique_ptr<detail::generation_impl> impl_;
  std::shared_ptr<detail::device_context<Communicator>> device_;
  std::unique_ptr<group_set> groups_ = std::make_unique<group_set>();
};

}  // namespace stint
