#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include <stint/core/detail/text.hpp>
#include <stint/core/environment.hpp>
#include <stint/topology/detail/interactive_shell.hpp>

namespace stint {

/// The launcher that has started this program, perhaps many times over, as its variables tell:
/// torchrun, mpirun, srun, Kubeflow, or an Indexed Job.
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
  int fewest_copies = 0;  ///< Of an elastic launcher, whose `copies` are the most; or else 0.

  /// The innermost. Slurm's variables win over those of a pod that Slurm runs in. Variables that an
  /// interactive shell has only `inherited` do not count. It throws `config_error` if they
  /// contradict each other.
  static outer_launcher of(
      const environment& variables,
      const environment& inherited = detail::variables_of_interactive_shell()) {
    const auto is_new = [&](std::initializer_list<const char*> names) {
      return std::ranges::any_of(
          names, [&](auto* each) { return variables.text(each) != inherited.text(each); });
    };
    std::vector<outer_launcher> nest;  // From the inside out.
    for (const auto& names : families) {
      if (!is_new({names.copies, names.index, names.local_index, names.start})) continue;
      if (auto found = read(variables, names)) nest.push_back(std::move(*found));
    }
    if (!variables.text("SLURM_JOB_ID") && is_new({"PET_NNODES", "JOB_COMPLETION_INDEX"})) {
      if (auto pod = in_kubernetes(variables)) nest.push_back(std::move(*pod));
    }
    if (nest.size() > 1 && is_copy_of(nest[0], nest[1], variables)) nest.erase(nest.begin());
    for (std::size_t i = 1; i < nest.size(); ++i) {
      require_nested(nest[0], nest[i], variables);
      nest[0].spans_hosts = nest[0].spans_hosts || (nest[i].spans_hosts && nest[i].copies > 1);
    }
    return nest.empty() ? outer_launcher{} : nest[0];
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
        claimed != copies && !name.empty()) {
      throw config_error{fmt::format("WORLD_SIZE is {}, but {} has started {} ({})", claimed, name,
                                     copies, size_variable)};
    }
    if (copies == 0) throw config_error{name + " does not tell its size, so set STINT_RANKS"};
    for (const auto* granted : {"SLURM_NTASKS", "SLURM_JOB_NUM_NODES", "WORLD_SIZE"}) {
      if (!name.empty() || variables.number<int>(granted).value_or(1) <= 1) continue;
      throw config_error{fmt::format(
          "{} is {}, but this process was not started by srun or another launcher; do that, or set "
          "STINT_RANKS=1",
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
    const char* start;  ///< It differs from one of the launcher's starts to the next.
  };

  static constexpr std::array families{
      family{"torchrun", "WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
             "TORCHELASTIC_RUN_ID"},
      family{"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK",
             "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
      family{"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID",
             "SLURM_STEP_TASKS_PER_NODE", "SLURM_TASK_PID"}};

  static void require_below(const environment& variables, const char* name, int value,
                            const char* bound_name, int bound) {
    if (value >= 0 && value < bound) return;
    throw config_error{fmt::format("{} is {}, which contradicts {}, {}", name,
                                   variables.text(name).value_or("unset"), bound_name,
                                   variables.text(bound_name).value_or("unset"))};
  }

  /// For a launcher that gives torchrun's ranks, but not how many of them each host has.
  static bool has_remote_master(const environment& variables) {
    const auto master = variables.text("MASTER_ADDR").value_or("localhost");
    const bool is_pod = variables.text("KUBERNETES_SERVICE_HOST") && !variables.text("LOCAL_RANK");
    return is_pod || (master != "localhost" && master != "::1" && !master.starts_with("127."));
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
    found.spans_hosts = here ? here != std::to_string(*copies)
                             : found.name == "torchrun" && *copies > 1 && variables.text("RANK") &&
                                   has_remote_master(variables);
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
    const auto nodes = variables.text("PET_NNODES");
    if (!nodes && !index) return std::nullopt;
    if (!nodes) return outer_launcher{"an Indexed Job or a JobSet", "", 0, *index, 0, 1, true};

    const auto bounds = detail::separated_by(':', *nodes);
    const int fewest = detail::integer_in<int>(bounds.front()).value_or(0);
    const int most = detail::integer_in<int>(bounds.back()).value_or(0);
    if (bounds.size() > 2 || fewest < 1 || most < fewest)
      throw config_error{"PET_NNODES is '" + *nodes + "', which is neither a count nor MIN:MAX"};
    const int rank = variables.number<int>("PET_NODE_RANK").value_or(index.value_or(0));
    require_below(variables, "PET_NODE_RANK", rank, "PET_NNODES", most);
    return outer_launcher{.name = "Kubeflow",
                          .size_variable = "PET_NNODES",
                          .copies = most,
                          .index = rank,
                          .local_copies = 1,
                          .spans_hosts = most > 1,
                          .processes = variables.text("PET_NPROC_PER_NODE"),
                          .fewest_copies = fewest < most ? fewest : 0};
  }

  /// Whether torchrun's variables are only another launcher's under new names. Batch scripts,
  /// enroot's hook for NGC's images and a PyTorchJob set those for programs that expect torchrun.
  static bool is_copy_of(const outer_launcher& inner, const outer_launcher& outer,
                         const environment& variables) {
    if (inner.name != "torchrun" || variables.text("TORCHELASTIC_RUN_ID")) return false;
    if (!variables.text("RANK")) return true;
    // In a PyTorchJob, WORLD_SIZE counts the processes that torchrun is yet to start.
    if (outer.size_variable == "PET_NNODES") return !variables.text("LOCAL_RANK");
    if (inner.copies != outer.copies) return false;
    // A batch script that exports it gives all of its tasks the same.
    if (variables.text("LOCAL_RANK") && inner.local_index != outer.local_index) {
      throw config_error{fmt::format("LOCAL_RANK is {}, but for {} this is process {} of its host",
                                     inner.local_index, outer.name, outer.local_index)};
    }
    return true;
  }

  /// Each of the outer launcher's copies starts at least one of the inner one's.
  static void require_nested(const outer_launcher& inner, const outer_launcher& outer,
                             const environment& variables) {
    const int started = outer.fewest_copies > 0 ? outer.fewest_copies : outer.copies;
    if (inner.copies >= started) return;
    throw config_error{fmt::format(
        "{} is {}, but {} has started {} ({}), so they would be separate jobs in one run directory",
        inner.size_variable, variables.text(inner.size_variable).value_or(""), outer.name, started,
        outer.size_variable)};
  }
};

}  // namespace stint
