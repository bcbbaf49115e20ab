#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/catalog.hpp>
#include <stint/control/detail/command.hpp>
#include <stint/control/detail/drain.hpp>
#include <stint/control/detail/join_gate.hpp>
#include <stint/elastic/detail/checks/skipped_steps.hpp>
#include <stint/elastic/detail/checks/state_watch.hpp>
#include <stint/elastic/detail/local_topology.hpp>
#include <stint/elastic/detail/membership/client.hpp>
#include <stint/elastic/detail/moves.hpp>
#include <stint/elastic/detail/recovery/undo_log.hpp>
#include <stint/elastic/detail/run_stores.hpp>
#include <stint/job/options.hpp>

namespace stint::detail {

/// This process as a member of its job: what it lends to the components, and its membership.
struct job_member {
  job_member(const options& given, const component_list& parts, std::shared_ptr<copier> device,
             std::optional<int> gpu)
      : setup{given},
        notices{given, !given.launch_id.empty()},
        context{make_context(std::move(device), gpu)},
        pings{context.rpc.serve(rpc_service::ping,
                                std::bind_front(answer_ping, context.stores.rendezvous))},
        refusals{context.rpc.serve(rpc_service::commands, refuse_command)},
        membership{add_components(parts),
                   {context.sink(), std::bind_front(&job_member::on_eviction, this),
                    [this](const save_request& request) {
                      undo.revert_if_undecided();
                      samples.invalidate_if_changed(context.live_state());
                      if (auto* tier = context.saves.checkpoints)
                        tier->save_without_generation(request);
                    },
                    std::bind_front(&job_member::end_if_records_are_gone, this),
                    [this](std::int64_t number, instant ended) {
                      undo.revert_if_undecided();
                      for (auto* each : builtins) each->while_joining({number, {}, {}, ended});
                    }}} {}

  options setup;
  preemption notices;
  decltype(bootstrap::on_stranger) on_stranger;  ///< Logs a connection that was refused.
  job_context context;
  tensor_samples samples{*context.device};
  undo_log undo{*context.device};
  std::atomic<bool> has_refused = false;  ///< A `config_error` is ending this process.
  std::vector<builtin_component*> builtins;
  registration pings;
  registration refusals;         ///< The commands component takes their place.
  membership_client membership;  ///< Last, so that the process leaves before components end.

  std::int64_t last_joined = 0;
  skipped_steps skipped;
  bool has_finished = false;

 private:
  job_context make_context(std::shared_ptr<copier> device, std::optional<int> gpu) {
    auto self =
        occupy_host({setup.node, setup.launch_id, setup.local_rank, setup.local_size, gpu},
                    {setup.host, setup.location, setup.ranks > std::max(setup.local_size, 1),
                     setup.bind, setup.tune_nccl});
    const auto stores = run_stores::open(setup, setup.fingerprint, setup.allow);
    const auto secret = job_secret(stores.rendezvous, setup.secret_file);
    const auto events =
        std::make_shared<event_dispatcher>(stores.run, setup.notices, setup.on_event);
    on_stranger = std::bind_front(&event_dispatcher::record_rejection, events);
    const auto fatal = std::make_shared<fatal_handler>(events, self.host(), setup.on_fatal);
    return {setup,
            setup.allow,
            std::move(self),
            stores,
            secret,
            std::move(device),
            events,
            fatal,
            {random_bits() | 1U, setup.address, secret, on_stranger},
            sections{[this](instant end) { membership.set_section_deadline(end); }}};
  }

  /// Gives what the protocol needs to know, some of which the components decide.
  protocol_runtime::setup add_components(component_list parts) {
    parts += builtin<drain_component>(hook_order::drain, &notices, preemption_options{setup});
    const auto publish = [this](const rank_request& request) { membership.set_request(request); };
    parts += builtin<move_component>(hook_order::drain, publish);
    std::string names;
    for (const auto& each : parts.factories()) {
      auto made = each.make(context);
      if (!made) continue;
      if (auto* own = dynamic_cast<builtin_component*>(made.get())) builtins.push_back(own);
      context.components.push_back(std::move(made));
      names += (names.empty() ? "" : ",") + each.name;
    }
    if (setup.restart_processes && context.saves.snapshots == nullptr) {
      throw config_error{"processes can restart only in a job with the snapshots component"};
    }
    if (setup.checkpoint_every > 0 && context.saves.checkpoints == nullptr) {
      throw config_error{
          "there is a checkpoint interval, but the job has no checkpointing component"};
    }
    context.shared_settings["components"] = names;  // They take part in agreements.

    const auto& where = context.rpc.self();
    const process self{where,
                       where.port,
                       context.self.host(),
                       setup.launch_id,
                       process_mark::of_self(),
                       unix_time() - process_age().count(),
                       context.snapshot_memory_id,
                       context.self.machine.where,
                       setup.local_rank,
                       context.self.has_nvlink()};
    return {context.stores.rendezvous,
            self,
            context.secret,
            job_shape::of(setup, context.shared_settings),
            next_generation(context.stores.checkpoints),
            on_stranger};
  }

  void on_eviction(std::int64_t generation, const std::string& cause) {
    if (has_refused && setup.restart_processes) return;  // A replacement would be refused too.
    const auto late = context.sections.overrun();
    context.fatal->give_up(generation,
                           late ? cause + "; it overran the section '" + *late + "'" : cause);
  }

  /// Without its records nobody can find the job, and its survivors cannot regroup.
  void end_if_records_are_gone(std::int64_t generation) {
    const auto& store = context.stores.rendezvous;
    bool are_gone = false;
    ignoring_store_failure(
        [&] { are_gone = generation_records{store}.are_gone_since(generation); });
    if (!are_gone) return;
    undo.revert_if_undecided();
    auto* tier = context.saves.checkpoints;
    if (tier != nullptr) tier->save_without_records();
    throw no_progress{
        "the run's records in " + store.locate("") +
        " have been deleted, so its ranks cannot regroup" +
        (tier != nullptr
             ? "; the survivors have saved what they had, and the same command goes on from that"
             : "")};
  }
};

}  // namespace stint::detail
