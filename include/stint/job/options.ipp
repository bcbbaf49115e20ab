#include <fmt/core.h>

#include <stint/checkpoint/detail/load/change_settings.hpp>
#include <stint/core/detail/option_reader.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/elastic/detail/groups/group_plan.hpp>
#include <stint/elastic/detail/local_topology.hpp>
#include <stint/elastic/detail/run_stores.hpp>
#include <stint/elastic/detail/snapshot/settings.hpp>
#include <stint/health/detail/settings.hpp>
#include <stint/job/options.hpp>
#include <stint/topology/outer_launcher.hpp>
#include <stint/topology/placement.hpp>

namespace stint {
namespace detail {

/// For a process that neither `stint run` nor the user has given its place.
inline void read_outer_launcher(const environment& variables, options& into) {
  const auto outer = outer_launcher::of(variables);
  into.ranks = outer.processes_of_job(variables, variables.text("STINT_RANKS").has_value());
  into.local_rank = outer.local_index;
  into.local_size = outer.local_copies;
  into.min_ranks = std::max(outer.fewest_copies, 1);
  if (outer.spans_hosts) into.address = "auto";
}

}  // namespace detail

options options::from_environment(const environment& variables) {
  options result;
  const detail::option_reader read{variables};
  const bool is_placed = variables.text("STINT_LOCAL_RANK") && variables.text("STINT_RANKS");
  if (!is_placed) detail::read_outer_launcher(variables, result);
  read("SPARES", result.spares);
  result.ranks -= result.spares;
  read("RANKS", result.ranks);
  read("MIN", result.min_ranks);
  read("RUN_DIR", result.run_dir);
  read("CHECKPOINT_DIR", result.checkpoint_dir);
  read("RENDEZVOUS", result.rendezvous);
  read("SECRET_FILE", result.secret_file);
  read("HEARTBEAT_TIMEOUT", result.heartbeat_timeout);
  read("HANG_TIMEOUT", result.hang_timeout);
  read("HANG_FACTOR", result.hang_factor);
  read("MIN_HANG_TIMEOUT", result.min_hang_timeout);
  detail::read_snapshot_options(variables, result);
  read("RESTART_PROCESSES", result.restart_processes);
  read("ABORT_TIMEOUT", result.abort_timeout);
  read("JOIN_TIMEOUT", result.join_timeout);
  read("REGROUP_TIMEOUT", result.regroup_timeout);
  read("FAN_OUT", result.fan_out);
  read("CHECKPOINT_EVERY", result.checkpoint_every);
  read("TUNE_CHECKPOINTS", result.tune_checkpoints);
  read("EXPECTED_MTBF", result.expected_mtbf);
  read("KEEP_CHECKPOINTS", result.keep_checkpoints);
  read("KEEP_EVERY", result.keep_every);
  detail::refuse_to_ignore_wrappers(variables, result);
  read("HOST", result.host);
  result.node = detail::read_node_name(variables);
  read("ADDRESS", result.address);
  read("LOCAL_RANK", result.local_rank);
  read("LOCAL_SIZE", result.local_size);
  if (result.local_size <= result.local_rank) result.local_size = 0;
  read("BIND", result.bind);
  read("TUNE_NCCL", result.tune_nccl);
  read("CONFINE", result.confine);
  if (const auto order = variables.text("STINT_PLACEMENT"); order == "hostname") {
    result.placement = rank_order::hostname;
  } else if (order && order != "topology") {
    throw config_error{"the placement '" + *order + "' is neither topology nor hostname"};
  }
  read("LAUNCH_ID", result.launch_id);
  read("HEALING_GBIT_PER_S", result.healing_gbit_per_s);
  read("KEEP_GROUPS", result.keep_groups);
  read("RESIZE_COMMUNICATORS", result.resize_communicators);
  read("GROW_COMMUNICATORS", result.grow_communicators);
  result.allow = detail::read_allowed_changes(variables);
  read("DUMP_STACKS", result.dump_stacks);
  read("NOTICES", result.notices);
  result.handle_signals = true;
  read("HANDLE_SIGNALS", result.handle_signals);
  result.end_time = variables.number<double>("SLURM_JOB_END_TIME").value_or(0);
  if (result.end_time > 0 && !variables.text("STINT_END_TIME"))
    result.slurm_job = variables.text("SLURM_JOB_ID").value_or("");
  read("END_TIME", result.end_time);
  read("STOP_MARGIN", result.stop_margin);
  result.health = detail::read_health_options(variables);
  return result;
}

void options::validate() const {
  using detail::is_between;
  constexpr auto require = detail::require_option;
  require(!run_dir.empty() || run_store,
          "there is no run directory: start this program with `stint run`, or set STINT_RUN_DIR");
  require(spares >= 0, "the number of spares cannot be negative");
  require(ranks >= 1, fmt::format("a job needs at least 1 rank, not {}", ranks));
  require(spares <= detail::max_ranks - ranks,
          fmt::format("{} ranks and {} spares are more than the limit of {} processes in a job",
                      ranks, spares, detail::max_ranks));
  require(
      min_ranks >= 1 && min_ranks <= ranks,
      fmt::format("the minimum of {} ranks is not between 1 and the {} wanted", min_ranks, ranks));
  require(fan_out >= 1 && fan_out <= 64,
          fmt::format("the fan-out {} is not within 1 to 64", fan_out));
  require(checkpoint_every >= automatic, "the checkpoint interval cannot be negative");
  require(detail::is_finite_double(hang_factor) && hang_factor > 1,
          fmt::format("the hang factor must be more than 1, not {:g}", hang_factor));
  detail::validate(static_cast<const snapshot_options&>(*this));
  require(!restart_processes || (snapshots && !snapshot_memory.empty()),
          "processes can restart only from snapshots in memory that outlives them: start this "
          "program with `stint run`, or set STINT_SNAPSHOT_MEMORY");
  require(!legal_size || legal_size(ranks),
          fmt::format("the {} ranks wanted are not a legal size", ranks));
  require(local_rank >= 0, "the local rank cannot be negative");
  for (const auto& [name, timeout] : {std::pair{"heartbeat", heartbeat_timeout.count()},
                                      {"hang", hang_timeout.count()},
                                      {"shortest hang", min_hang_timeout.count()},
                                      {"abort", abort_timeout.count()},
                                      {"join", join_timeout.count()},
                                      {"regroup", regroup_timeout.count()}}) {
    require(is_between(timeout, 0.1, 1e7),
            fmt::format("the {} timeout of {:g} s is not within 0.1 s to 1e7 s", name, timeout));
  }
  require(is_between(expected_mtbf.count(), 0.1, 1e9),
          "the expected time between failures is not within 0.1 s to 1e9 s");
  require(is_between(end_time, 0, 1e12) && is_between(stop_margin.count(), 0, 1e7),
          "the end time and the stop margin must be seconds, and not negative");
  require(is_between(healing_gbit_per_s, 0, 1e6), "the rate of healing is not within 0 to 1e6");
  detail::validate(health);
  detail::plan_groups(mesh{0, ranks, axes, overlays}, groups);
  detail::require_stages_apart(ranks, axes, overlays);
  topology::least_confinement({axes, overlays}, confine);
}

}  // namespace stint
