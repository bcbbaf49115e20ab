#include <stint/topology/outer_launcher.hpp>

#include "support.hpp"

using stint::config_error;

namespace {

stint::options read(const stint::environment& variables) {
  return stint::options::from_environment(variables);
}

}  // namespace

TEST_SUITE_BEGIN("launchers");

TEST_CASE("each launcher's variables give the size and the local rank") {
  const auto srun = read({{"SLURM_STEP_NUM_TASKS", "8"},
                          {"SLURM_PROCID", "5"},
                          {"SLURM_LOCALID", "1"},
                          {"SLURM_STEP_TASKS_PER_NODE", "4(x2)"}});
  CHECK(std::tuple{srun.ranks, srun.local_rank, srun.local_size} == std::tuple{8, 1, 4});
  CHECK(srun.address != "127.0.0.1");
  CHECK(read({{"JOB_COMPLETION_INDEX", "2"}, {"STINT_RANKS", "3"}}).address != "127.0.0.1");
  CHECK(read({{"PET_NNODES", "3"}, {"JOB_COMPLETION_INDEX", "2"}}).ranks == 3);
  // torchrun under srun.
  CHECK(read({{"SLURM_STEP_NUM_TASKS", "2"}, {"WORLD_SIZE", "8"}, {"RANK", "7"}}).ranks == 8);
}

TEST_CASE("torchrun's variables that only repeat another launcher's count as that launcher's") {
  const auto pyxis = read({{"SLURM_STEP_NUM_TASKS", "8"},
                           {"SLURM_PROCID", "5"},
                           {"SLURM_LOCALID", "1"},
                           {"SLURM_STEP_TASKS_PER_NODE", "4(x2)"},
                           {"WORLD_SIZE", "8"},
                           {"RANK", "5"},
                           {"LOCAL_RANK", "1"}});
  CHECK(std::tuple{pyxis.ranks, pyxis.local_size, pyxis.address} == std::tuple{8, 4, "auto"});

  const auto pod = stint::outer_launcher::of(
      {{"WORLD_SIZE", "32"}, {"RANK", "3"}, {"PET_NNODES", "8"}, {"PET_NODE_RANK", "3"}});
  CHECK(std::tuple{pod.name, pod.copies, pod.index} == std::tuple{"Kubeflow", 8, 3});
}

TEST_CASE("ranks without a count for each host span hosts if their master is elsewhere") {
  stint::environment variables{{"WORLD_SIZE", "2"}, {"RANK", "0"}, {"MASTER_ADDR", "localhost"}};
  CHECK(read(variables).address == "127.0.0.1");
  variables.set("MASTER_ADDR", "tray-1");
  CHECK(read(variables).address == "auto");
}

TEST_CASE("an elastic policy gives the wanted and the fewest ranks") {
  const auto elastic = read({{"PET_NNODES", "2:8"}});
  CHECK(std::pair{elastic.min_ranks, elastic.ranks} == std::pair{2, 8});
  // torchrun, which has started with three of those pods.
  CHECK(
      read(
          {{"PET_NNODES", "2:8"}, {"WORLD_SIZE", "3"}, {"RANK", "1"}, {"TORCHELASTIC_RUN_ID", "x"}})
          .ranks == 3);
  CHECK_FAILS(config_error, "neither a count nor MIN:MAX", read({{"PET_NNODES", "8:2"}}));
}

TEST_CASE("variables that contradict each other never make a job of one process") {
  CHECK_FAILS(config_error, "RANK is 3, which contradicts WORLD_SIZE, unset",
              read({{"RANK", "3"}}));
  CHECK_FAILS(config_error, "contradicts WORLD_SIZE, 2",
              read({{"RANK", "2"}, {"WORLD_SIZE", "2"}}));
  CHECK_FAILS(config_error, "separate jobs",
              read({{"WORLD_SIZE", "1"}, {"RANK", "0"}, {"SLURM_STEP_NUM_TASKS", "4"}}));
  CHECK_FAILS(config_error, "WORLD_SIZE is 8, but srun has started 2",
              read({{"WORLD_SIZE", "8"}, {"SLURM_STEP_NUM_TASKS", "2"}}));
  CHECK_FAILS(config_error, "not started by srun", read({{"SLURM_NTASKS", "4"}}));
  CHECK_FAILS(config_error, "set STINT_RANKS", read({{"JOB_COMPLETION_INDEX", "0"}}));
  CHECK_FAILS(config_error, "put `stint run`",
              read({{"PET_NNODES", "2"}, {"PET_NPROC_PER_NODE", "4"}}));
}

TEST_CASE("where Slurm runs in a pod, its variables win, and a file names the machine") {
  const test::scratch_dir dir;
  std::ofstream{dir.path("name")} << "tray-7\n";
  stint::environment variables{{"SLURM_JOB_ID", "1"},
                               {"SLURM_STEP_NUM_TASKS", "2"},
                               {"JOB_COMPLETION_INDEX", "9"},
                               {"KUBERNETES_SERVICE_HOST", "192.0.2.1"},
                               {"NODE_NAME", "of-the-login-pod"}};
  CHECK(read(variables).ranks == 2);
  CHECK(read(variables).node.empty());
  variables.set("STINT_NODE_FILE", dir.path("name"));
  CHECK(read(variables).node == "tray-7");
}

TEST_SUITE_END();
