#include <fmt/core.h>

#include <sstream>

#include <stint/core/detail/system.hpp>
#include <stint/core/half.hpp>
#include <stint/elastic/detail/groups/group_plan.hpp>
#include <stint/elastic/detail/local_topology.hpp>
#include <stint/elastic/detail/run_stores.hpp>
#include <stint/health/detail/checks/expectations.hpp>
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

inline check_depth read_check_depth(const environment& variables) {
  const auto depth = variables.text("STINT_CHECKS").value_or("quick");
  if (depth == "quick") return check_depth::quick;
  if (depth == "full") return check_depth::full;
  if (depth == "none") return check_depth::none;
  throw config_error{"the checks '" + depth + "' are not one of none, quick and full"};
}

inline allowed_changes read_allowed_changes(const environment& variables) {
  const auto list = [&](const char* name) {
    std::vector<std::string> items;
    std::istringstream text{variables.text(name).value_or("")};
    for (std::string item; std::getline(text, item, ',');) items.push_back(item);
    return items;
  };
  allowed_changes allowed{list("STINT_ALLOW_CHANGE"), list("STINT_ALLOW_NEW"),
                          list("STINT_ALLOW_DROPPED")};
  for (const auto& each : list("STINT_RENAME")) {
    const auto equals = each.find('=');
    if (equals == 0 || equals == std::string::npos) {
      throw config_error{"the rename '" + each + "' does not read OLD=NEW"};
    }
    allowed.renamed[each.substr(0, equals)] = each.substr(equals + 1);
  }
  return allowed;
}

}  // namespace detail

options options::from_environment(const environment& variables) {
  options result;
  const auto read = [&]<class T>(const std::string& name, T& field) {
    if constexpr (std::same_as<T, std::string>) {
      field = variables.text("STINT_" + name).value_or(field);
    } else if constexpr (std::same_as<T, bool>) {
      field = variables.number<int>("STINT_" + name).value_or(field) != 0;
    } else if constexpr (std::same_as<T, seconds>) {
      field = seconds{variables.number<double>("STINT_" + name).value_or(field.count())};
    } else {
      field = variables.number<T>("STINT_" + name).value_or(field);
    }
  };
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
  read("SNAPSHOTS", result.snapshots);
  read("SNAPSHOT_EVERY", result.snapshot_every);
  read("REPLICATE_EVERY", result.replicate_every);
  read("REPLICA_GBIT_PER_S", result.replica_gbit_per_s);
  read("MAX_LOST_STEPS", result.max_lost_steps);
  read("SNAPSHOT_MEMORY", result.snapshot_memory);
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
  auto& health = result.health;
  health.checks.depth = detail::read_check_depth(variables);
  read("EXPECT", health.checks.expect);
  read("KERNEL_LOG", health.checks.kernel_log);
  read("INFINIBAND_SYSFS", health.checks.infiniband_sysfs);
  read("MONITOR_INTERVAL", health.monitor_interval);
  read("STRAGGLER_FACTOR", health.straggler_factor);
  read("COMPARE_REPLICAS", health.compare_replicas);
  read("COMPARE_EVERY", health.compare_every);
  read("CHECKSUM_BUDGET", health.checksum_budget);
  read("REPLAY_SPIKES", health.replay_spikes);
  read("MAX_QUARANTINED", health.max_quarantined);
  read("ON_QUARANTINE", health.on_quarantine);
  read("FABRIC_TIMEOUT", health.fabric_timeout);
  read("SLOW_LINK_FACTOR", health.slow_link_factor);
  read("LINK_RETRY", health.link_retry);
  return result;
}

void options::validate() const {
  const auto require = [](bool holds, const std::string& otherwise) {
    if (!holds) throw config_error{otherwise};
  };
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
  require(max_lost_steps >= 1 && max_lost_steps <= 1'000'000'000,
          fmt::format("the most steps to lose must be within 1 to 1e9, not {}", max_lost_steps));
  for (const auto& [name, every] :
       {std::pair{"snapshot_every", snapshot_every}, {"replicate_every", replicate_every}}) {
    require(every >= 1 && every <= max_lost_steps,
            fmt::format("{} is {}, which is not within 1 to max_lost_steps, {}", name, every,
                        max_lost_steps));
  }
  require(replica_gbit_per_s == 0 || replica_gbit_per_s >= 0.001,
          "the replicas' bandwidth must be at least 0.001 Gbit/s, or 0 for no limit");
  require(!restart_processes || (snapshots && !snapshot_memory.empty()),
          "processes can restart only from snapshots in memory that outlives them: start this "
          "program with `stint run`, or set STINT_SNAPSHOT_MEMORY");
  require(!legal_size || legal_size(ranks),
          fmt::format("the {} ranks wanted are not a legal size", ranks));
  require(local_rank >= 0, "the local rank cannot be negative");
  const auto is_within = [](double value, double least, double most) {
    return detail::is_finite_double(value) && value >= least && value <= most;
  };
  for (const auto& [name, timeout] : {std::pair{"heartbeat", heartbeat_timeout.count()},
                                      {"hang", hang_timeout.count()},
                                      {"shortest hang", min_hang_timeout.count()},
                                      {"abort", abort_timeout.count()},
                                      {"join", join_timeout.count()},
                                      {"regroup", regroup_timeout.count()}}) {
    require(is_within(timeout, 0.1, 1e7),
            fmt::format("the {} timeout of {:g} s is not within 0.1 s to 1e7 s", name, timeout));
  }
  require(is_within(expected_mtbf.count(), 0.1, 1e9),
          "the expected time between failures is not within 0.1 s to 1e9 s");
  require(is_within(end_time, 0, 1e12) && is_within(stop_margin.count(), 0, 1e7),
          "the end time and the stop margin must be seconds, and not negative");
  require(is_within(health.monitor_interval.count(), 0, 1e7),
          "the monitor's interval is not within 0 s to 1e7 s");
  require(is_within(health.fabric_timeout.count(), 0, 1e7),
          "the fabric timeout is not within 0 s to 1e7 s");
  require(is_within(health.straggler_factor, 0, 0) || is_within(health.straggler_factor, 1.05, 1e3),
          fmt::format("the straggler factor {:g} is neither 0 nor within 1.05 to 1000",
                      health.straggler_factor));
  require(is_within(healing_gbit_per_s, 0, 1e6), "the rate of healing is not within 0 to 1e6");
  require(health.compare_every >= 0, "the interval between comparisons cannot be negative");
  require(is_within(health.checksum_budget, 0, 1), "the checksum budget is not within 0 to 1");
  require(is_within(health.slow_link_factor, 0, 0) || is_within(health.slow_link_factor, 1.5, 1e6),
          "the slow link factor is neither 0 nor within 1.5 to 1e6");
  require(is_within(health.link_retry.count(), 1, 1e9), "the link retry is not within 1 to 1e9 s");
  require(health.policy != nullptr, "the health policy is empty");
  [[maybe_unused]] const detail::expectations must_parse{health.checks.expect};
  detail::plan_groups(mesh{0, ranks, axes, overlays}, groups);
  detail::require_stages_apart(ranks, axes, overlays);
  topology::least_confinement({axes, overlays}, confine);
}

}  // namespace stint
