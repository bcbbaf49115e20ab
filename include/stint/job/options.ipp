#include <fmt/core.h>

#include <array>
#include <charconv>
#include <sstream>

#include <stint/core/detail/system.hpp>
#include <stint/core/half.hpp>
#include <stint/job/options.hpp>
#include <stint/topology/detail/least_confinement.hpp>

namespace stint {
namespace detail {

/// Takes the world's size and this process's place in it from the innermost launcher.
inline void read_foreign_launcher(const environment& variables, options& into) {
  struct launcher {
    const char* world_size;
    const char* local_rank;
    const char* local_size;
  };
  constexpr std::array launchers{
      launcher{"WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
      launcher{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
      launcher{"SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"}};
  for (const auto& each : launchers) {
    const auto size = variables.number<int>(each.world_size);
    if (!size) continue;
    into.ranks = *size;
    into.local_rank = variables.number<int>(each.local_rank).value_or(0);
    const auto all = std::to_string(*size);
    const auto here = variables.text(each.local_size);
    if (here.value_or(all) != all) into.address = host_name();
    // Slurm lists the hosts' counts, as in "4(x3),1", and that settles it if they are all the same.
    if (here && here->find(',') == std::string::npos) {
      std::from_chars(here->data(), here->data() + here->size(), into.local_size);
    }
    return;
  }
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

/// Only a program that wants the wrappers compiles them. Any other must not write plain text.
inline void refuse_to_ignore_wrappers(const environment& variables, options& into) {
  for (const std::string name : {"STINT_CACHE_DIR", "STINT_KEY_COMMAND", "STINT_KEY_FILE"}) {
    if (name != "STINT_CACHE_DIR") variables.refuse_empty(name);
    if (!variables.text(name)) continue;
    into.wrap_checkpoints = [name](const any_store& /*plain*/) -> any_store {
      throw config_error{"this program ignores " + name +
                         "; it would have to set options.wrap_checkpoints to store_wrappers{}"};
    };
  }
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
  detail::read_foreign_launcher(variables, result);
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
  read("MAX_LOST_STEPS", result.max_lost_steps);
  read("SNAPSHOT_MEMORY", result.snapshot_memory);
  read("RESTART_PROCESSES", result.restart_processes);
  read("ABORT_TIMEOUT", result.abort_timeout);
  read("JOIN_TIMEOUT", result.join_timeout);
  read("REGROUP_TIMEOUT", result.regroup_timeout);
  read("FAN_OUT", result.fan_out);
  read("CHECKPOINT_EVERY", result.checkpoint_every);
  read("KEEP_CHECKPOINTS", result.keep_checkpoints);
  read("KEEP_EVERY", result.keep_every);
  detail::refuse_to_ignore_wrappers(variables, result);
  read("HOST", result.host);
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
  read("RESIZE_COMMUNICATORS", result.resize_communicators);
  read("GROW_COMMUNICATORS", result.grow_communicators);
  result.allow = detail::read_allowed_changes(variables);
  read("DUMP_STACKS", result.dump_stacks);
  read("NOTICES", result.notices);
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
  require(
      min_ranks >= 1 && min_ranks <= ranks,
      fmt::format("the minimum of {} ranks is not between 1 and the {} wanted", min_ranks, ranks));
  require(fan_out >= 1 && fan_out <= 64,
          fmt::format("the fan-out {} is not within 1 to 64", fan_out));
  require(checkpoint_every >= 0, "the checkpoint interval cannot be negative");
  require(is_finite(static_cast<float>(hang_factor)) && hang_factor > 1,
          fmt::format("the hang factor must be more than 1, not {:g}", hang_factor));
  require(max_lost_steps >= 1 && max_lost_steps <= 1'000'000'000,
          fmt::format("the most steps to lose must be within 1 to 1e9, not {}", max_lost_steps));
  for (const auto& [name, every] :
       {std::pair{"snapshot_every", snapshot_every}, {"replicate_every", replicate_every}}) {
    require(every >= 1 && every <= max_lost_steps,
            fmt::format("{} is {}, which is not within 1 to max_lost_steps, {}", name, every,
                        max_lost_steps));
  }
  require(!restart_processes || (snapshots && !snapshot_memory.empty()),
          "processes can restart only from snapshots in memory that outlives them: start this "
          "program with `stint run`, or set STINT_SNAPSHOT_MEMORY");
  require(!legal_size || legal_size(ranks),
          fmt::format("the {} ranks wanted are not a legal size", ranks));
  require(local_rank >= 0, "the local rank cannot be negative");
  const auto require_timeout = [&](const char* name, seconds timeout) {
    require(is_finite(static_cast<float>(timeout.count())) && timeout >= seconds{0.1} &&
                timeout <= seconds{1e7},
            fmt::format("the {} timeout of {:g} s is not within 0.1 s to 1e7 s", name,
                        timeout.count()));
  };
  require_timeout("heartbeat", heartbeat_timeout);
  require_timeout("hang", hang_timeout);
  require_timeout("shortest hang", min_hang_timeout);
  require_timeout("abort", abort_timeout);
  require_timeout("join", join_timeout);
  require_timeout("regroup", regroup_timeout);
  [[maybe_unused]] const mesh must_fit{0, ranks, axes, overlays};
  detail::least_confinement({axes, overlays}, confine);
}

}  // namespace stint
