#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/detail/save/saver.hpp>
#include <stint/control/detail/preemption.hpp>
#include <stint/elastic/detail/checkpointing/emergency_save.hpp>
#include <stint/elastic/detail/checkpointing/lag_watch.hpp>
#include <stint/elastic/detail/checkpointing/save_schedule.hpp>
#include <stint/elastic/detail/command_log.hpp>
#include <stint/elastic/detail/fatal_handler.hpp>
#include <stint/elastic/detail/local_topology.hpp>
#include <stint/elastic/detail/membership/client.hpp>
#include <stint/elastic/detail/membership/restart_limit.hpp>
#include <stint/elastic/detail/membership/secret.hpp>
#include <stint/elastic/detail/recovery/state_transfer.hpp>
#include <stint/elastic/detail/snapshot/schedule.hpp>
#include <stint/elastic/detail/watchdog/adaptive_timeout.hpp>
#include <stint/elastic/detail/watchdog/flight_recorder.hpp>
#include <stint/elastic/detail/watchdog/hang_dumper.hpp>
#include <stint/elastic/detail/watchdog/sections.hpp>
#include <stint/health/detail/health_monitor.hpp>
#include <stint/job/detail/run_directory.hpp>

namespace stint::detail {

/// The last steps after which each kind of digest agreed. Negative until that is known.
struct soundness {
  std::int64_t replicas = -1;
  std::int64_t arithmetic = -1;
  bool is_cross_checked = false;  ///< Ever, in this run.
};

/// The parts of a job that outlive its generations, wired together.
struct services {
  services(options given, std::shared_ptr<copier> side_stream, std::optional<int> gpu)
      : setup{validated(std::move(given))},
        notices{setup},
        home{occupy(gpu)},
        run{open_run(setup)},
        checkpoint_store{open_checkpoints(setup, run)},
        rendezvous{open_rendezvous(setup, run)},
        secret{job_secret(rendezvous, setup.secret_file)},
        device{std::move(side_stream)},
        events{std::make_shared<event_dispatcher>(run, setup)},
        records{rendezvous},
        book{rendezvous},
        health{std::make_shared<health_monitor>(
            setup, home, gpu, checkpoint_store,
            std::make_shared<remediation>(setup, home.machine.where.nvlink_domain, book, sink()))},
        fate{std::make_shared<fatal_handler>(
            events, setup, std::bind_front(&health_monitor::take_last_look, health))},
        observer{run, events, setup},
        checkpoints{checkpoint_store,
                    device,
                    {{setup.keep_checkpoints, setup.hang_timeout, sink(), setup.fingerprint,
                      setup.keep_every, on_durable()},
                     std::bind_front(&generation_records::has_successor, records),
                     setup.live_fingerprint}},
        memory{setup.snapshots ? setup.snapshot_memory : "", setup.local_rank, run_id()},
        donations{random_bits() | 1U,
                  setup.address,
                  secret,
                  device,
                  memory,
                  setup,
                  on_stranger(),
                  std::bind_front(&services::answer, this)},
        snapshots{memory, donations, device, setup.fingerprint, sink()},
        snapshot_times{snapshots, setup},
        emergency_save{checkpoint_store, checkpoints, snapshots, memory, sink()},
        sections{[this](instant end) { control.set_section_deadline(end); }},
        control{
            {rendezvous, self(), secret, shape(), next_generation(checkpoint_store), on_stranger()},
            {sink(), std::bind_front(&services::on_eviction, this),
             [this](const save_request& order) {
               emergency_save.carry_out(order, control.self().id());
             },
             std::bind_front(&services::save_and_end_if_records_are_gone, this)}} {}

  options setup;
  preemption notices;
  local_topology home;  ///< Before any thread starts.
  any_store run;
  any_store checkpoint_store;
  any_store rendezvous;
  std::string secret;
  std::shared_ptr<copier> device;
  std::shared_ptr<event_dispatcher> events;
  generation_records records;
  command_log book;
  std::shared_ptr<health_monitor> health;
  std::shared_ptr<fatal_handler> fate;
  command_queue desk;
  hang_dumper observer;
  /// One that was taken for stopped and rolled back, as a suspended job can be.
  std::shared_ptr<std::atomic<std::int64_t>> abandoned_generation =
      std::make_shared<std::atomic<std::int64_t>>();
  saver checkpoints;
  scope_exit<std::function<void()>> await_writes{[this] {
    try {
      if (std::uncaught_exceptions() > 0) checkpoints.drain();
    } catch (const storage_error&) {  // NOLINT(bugprone-empty-catch): the exception says more.
    }
  }};
  shared_memory_pool memory;
  state_transfer donations;
  snapshot_writer snapshots;
  snapshot_schedule snapshot_times;
  detail::emergency_save emergency_save;
  detail::sections sections;
  restart_limit restarts;
  adaptive_timeout steps;
  lag_watch lag;
  save_schedule saves{setup};
  soundness sound;
  /// The generation of the last restore, and its end.
  std::optional<std::pair<std::int64_t, instant>> last_restore;
  std::string recorded_calls;  ///< The calls of a step that stalled.
  std::optional<instant> replacements_due;
  int failed_final_saves = 0;
  instant final_save_due;            ///< Set at the first of those.
  int generations_without_step = 0;  ///< The most that any member has seen.
  std::int64_t skipped_in_a_row = 0;
  std::optional<history> past;  ///< From the first restore on.
  bool is_stopping = false;
  bool is_preempted = false;
  bool has_finished = false;
  const state_contents* last_state = nullptr;
  std::weak_ptr<const void> last_state_lives;
  membership_client control;

  rpc_channel::stranger_report on_stranger() const {
    return std::bind_front(&event_dispatcher::turned_away, events);
  }

 private:
  std::string answer(std::string_view question) {
    const auto wish = unpack<order>(question);
    if (wish.kind == order_kind::ping) return lacks(wish.host) ? "absent" : "";
    return wish.kind == order_kind::dump ? pack(observer.look()) : pack(desk.submit_receipt(wish));
  }

  /// Without its records nobody can find the job, and its survivors cannot regroup.
  void save_and_end_if_records_are_gone(std::int64_t generation) const {
    try {
      if (records.has_claim(generation)) return;
    } catch (const storage_error&) {
      return;
    }
    emergency_save.carry_out_without_records(control.self().id(), setup.heartbeat_timeout / 2,
                                             setup.hang_timeout);
    throw no_progress{"the run's records in " + rendezvous.locate("") +
                      " have been deleted, so its ranks cannot regroup; the survivors have saved "
                      "what they had, and the same command goes on from that"};
  }

  bool lacks(const std::string& key) const try {
    return !key.empty() && !rendezvous.size(key);
  } catch (const error&) {
    return false;
  }

  static options validated(options given) {
    occupy_standard_descriptors();
    // A program that its launcher starts in a container may be unable to reach the memory.
    if (shared_memory_pool::is_lent(given.snapshot_memory) &&
        !shared_memory_pool::can_borrow(given.snapshot_memory)) {
      given.snapshot_memory.clear();
    }
    given.validate();
    return given;
  }

  local_topology occupy(std::optional<int> gpu) {
    auto found = local_topology::occupy(setup, gpu);
    setup.host = found.machine.name;
    if (setup.node.empty()) setup.node = setup.host;
    return found;
  }

  std::function<void(const checkpoint_info&)> on_durable() const {
    return [store = checkpoint_store, abandoned = abandoned_generation,
            tell = setup.on_durable](const checkpoint_info& saved) {
      if (history::of(store).abandons(saved.at)) {
        *abandoned = saved.at.generation;
      } else if (tell) {
        tell(saved);
      }
    };
  }

  event_sink sink() const {
    return [to = events](const event& news) { to->record(news); };
  }

  /// A named file can outlast a run directory, and meet another at the same path.
  std::uint64_t run_id() const {
    const bool is_named =
        !setup.snapshot_memory.empty() && !shared_memory_pool::is_lent(setup.snapshot_memory);
    return std::hash<std::string>{}(is_named ? records.run_id() : secret + run.locate(""));
  }

  process self() const {
    return {donations.self(),  donations.self().port,   setup.host,
            setup.launch_id,   process_mark::of_self(), unix_time() - process_age().count(),
            memory.identity(), home.machine.where,      setup.local_rank,
            home.has_nvlink()};
  }

  job_shape shape() const {
    job_shape result{setup};
    // Of what ranks tell each other within a generation, which older releases would misread.
    result.live_fingerprint["agreement format"] = "2";
    auto& layout = result.live_fingerprint["mesh"];
    const auto add = [&](const std::vector<axis>& axes) {
      for (const auto& [name, size] : axes) {
        layout += (layout.empty() ? "" : ",") + name + "=" +
                  (size == axis::elastic ? "*" : std::to_string(size));
      }
    };
    add(setup.axes);
    for (const auto& each : setup.overlays) add(each);
    if (setup.placement == rank_order::hostname) result.live_fingerprint["placement"] = "hostname";
    if (!setup.confine.empty()) result.live_fingerprint["confine"] = setup.confine;
    if (setup.replicate_every > setup.snapshot_every) {
      result.live_fingerprint["replicate_every"] = std::to_string(setup.replicate_every);
    }
    if (setup.restart_processes) result.live_fingerprint["restart_processes"] = "on";
    return result;
  }

  void on_eviction(std::int64_t generation, const std::string& cause) {
    const auto late = sections.overrun();
    observer.flush();
    fate->give_up(generation, late ? cause + "; it overran the section '" + *late + "'" : cause);
  }
};

}  // namespace stint::detail
