#pragma once

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <optional>
#include <string>

#include <stint/core/environment.hpp>

namespace stint {

/// The launcher that has started this program, perhaps many times over, as its variables tell:
/// torchrun, mpirun, srun, Kubeflow Trainer, or an Indexed Job.
struct outer_launcher {
  std::string name{};           ///< Empty if there is none.
  std::string size_variable{};  ///< Where `copies` comes from.
  int copies = 1;               ///< 0 if it does not say.
  int index = 0;
  int local_index = 0;
  int local_copies = 0;  ///< 0 if it does not say.
  bool spans_hosts = false;
  /// The processes that each copy is meant to start: a number, `auto` or `gpu`.
  std::optional<std::string> processes{};

  /// The innermost. Slurm's variables win over those of a pod that Slurm runs in. It throws
  /// `config_error` if they contradict each other.
  static outer_launcher of(const environment& variables) {
    std::optional<outer_launcher> inner;
    for (const auto& names : families) {
      const auto next = read(variables, names);
      if (next && inner) require_nested(*inner, *next, variables);
      // Scripts export WORLD_SIZE for programs that only torchrun would give a RANK.
      const bool is_echo = inner && inner->name == "torchrun" && !variables.text("RANK");
      if (next && (!inner || is_echo)) inner = next;
    }
    const auto pod = variables.text("SLURM_JOB_ID") ? std::nullopt : in_kubernetes(variables);
    if (inner && pod) {
      require_nested(*inner, *pod, variables);
      inner->spans_hosts = inner->spans_hosts || pod->copies > 1;
    }
    return inner.value_or(pod.value_or(outer_launcher{}));
  }

  /// The ranks and spares of a job whose processes this launcher has started itself. `is_given` if
  /// the user has named the number of ranks.
  int processes_of_job(const environment& variables, bool is_given) const {
    if (processes && processes != "1") {
      throw config_error{fmt::format(
          "PET_NPROC_PER_NODE is {}, but {} starts one process in each pod; put `stint run` or "
          "torchrun before this program",
          *processes, name)};
    }
    if (is_given) return copies;
    if (const int claimed = variables.number<int>("WORLD_SIZE").value_or(copies);
        claimed != copies) {
      throw config_error{fmt::format("WORLD_SIZE is {}, but {} has started {} ({})", claimed, name,
                                     copies, size_variable)};
    }
    if (copies == 0) throw config_error{name + " does not tell its size, so set STINT_RANKS"};
    for (const auto* granted : {"SLURM_NTASKS", "SLURM_JOB_NUM_NODES"}) {
      if (!name.empty() || variables.number<int>(granted).value_or(1) <= 1) continue;
      throw config_error{fmt::format(
          "{} is {}, but this process was not started by srun; do that, or set STINT_RANKS=1",
          granted, *variables.text(granted))};
    }
    return copies;
  }

 private:
  struct family {
    const char* name;
    const char* copies;
    const char* index;
    const char* local_index;
    const char* local_copies;
  };

  static constexpr std::array families{
      family{"torchrun", "WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
      family{"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK",
             "OMPI_COMM_WORLD_LOCAL_SIZE"},
      family{"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID",
             "SLURM_STEP_TASKS_PER_NODE"}};

  static void require_below(const environment& variables, const char* name, int value,
                            const char* bound_name, int bound) {
    if (value >= 0 && value < bound) return;
    throw config_error{fmt::format("{} is {}, which contradicts {}, {}", name,
                                   variables.text(name).value_or("unset"), bound_name,
                                   variables.text(bound_name).value_or("unset"))};
  }

  static std::optional<outer_launcher> read(const environment& variables, const family& names) {
    const auto copies = variables.number<int>(names.copies);
    const int index = variables.number<int>(names.index).value_or(0);
    if (!copies) {
      require_below(variables, names.index, index, names.copies, 1);
      return std::nullopt;
    }
    outer_launcher found{names.name, names.copies, *copies, index,
                         variables.number<int>(names.local_index).value_or(0)};
    const auto here = variables.text(names.local_copies);
    found.spans_hosts = here && here != std::to_string(*copies);
    // Slurm lists the hosts' counts, as in "4(x3),1", and that settles it if they are all the same.
    if (here && here->find(',') == std::string::npos) {
      std::from_chars(here->data(), here->data() + here->size(), found.local_copies);
    }
    require_below(variables, names.index, index, names.copies, *copies);
    require_below(variables, names.local_copies, found.local_copies, names.copies, *copies + 1);
    const bool is_local = found.local_copies > 0;
    require_below(variables, names.local_index, found.local_index,
                  is_local ? names.local_copies : names.copies,
                  is_local ? found.local_copies : *copies);
    return found;
  }

  static std::optional<outer_launcher> in_kubernetes(const environment& variables) {
    const auto index = variables.number<int>("JOB_COMPLETION_INDEX");
    if (const auto pods = variables.number<int>("PET_NNODES")) {
      const int rank = variables.number<int>("PET_NODE_RANK").value_or(index.value_or(0));
      require_below(variables, "PET_NODE_RANK", rank, "PET_NNODES", *pods);
      return outer_launcher{"Kubeflow Trainer",
                            "PET_NNODES",
                            *pods,
                            rank,
                            0,
                            1,
                            *pods > 1,
                            variables.text("PET_NPROC_PER_NODE")};
    }
    if (!index) return std::nullopt;
    return outer_launcher{"an Indexed Job or a JobSet", "", 0, *index, 0, 1, true};
  }

  /// Each of the outer launcher's copies starts at least one of the inner one's.
  static void require_nested(const outer_launcher& inner, const outer_launcher& outer,
                             const environment& variables) {
    if (inner.copies < outer.copies) {
      throw config_error{fmt::format(
          "{} is {}, but {} has started {} ({}), so they would be separate jobs in one run "
          "directory",
          inner.size_variable, inner.copies, outer.name, outer.copies, outer.size_variable)};
    }
    // A batch script that exports these gives all of its tasks the same.
    const bool is_copied = inner.name == "torchrun" && inner.copies == outer.copies &&
                           variables.text("LOCAL_RANK") && !variables.text("TORCHELASTIC_RUN_ID");
    if (is_copied && inner.local_index != outer.local_index) {
      throw config_error{fmt::format("LOCAL_RANK is {}, but for {} this is process {} of its host",
                                     inner.local_index, outer.name, outer.local_index)};
    }
  }
};

}  // namespace stint
