// What `stint check --pairs` does, but between GPUs. Start one for each GPU:
//
//   srun --ntasks-per-node=4 build/bin/check_pairs_cuda /shared/an-empty-folder
#include <iostream>
#include <stint/health/pairs.hpp>
#include <stint/topology/discovery.hpp>

#include "common/backend.hpp"

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const auto variables = stint::environment::of_process();
    const auto rank = variables.number<int>("SLURM_PROCID");
    if (argc != 2 || !rank) throw stint::config_error{"usage: srun check_pairs_cuda EMPTY-FOLDER"};
    const auto options = stint::options::from_environment(variables);
    const auto host = stint::topology::discover(variables);
    const auto result =
        stint::check_pairs<backend>(stint::directory_store{argv[1]},
                                    {.rank = *rank,
                                     .size = options.ranks,
                                     .host = host.name,
                                     .domain = host.where.nvlink_domain,
                                     .timeout = stint::seconds{60}},
                                    device_type::for_local_rank(options.local_rank));
    std::cout << host.name << ' ' << name_of(result.status) << ": " << result.detail << '\n';
    if (result.status == stint::check_status::fail) throw stint::error{host.name + " is sick"};
  });
}
