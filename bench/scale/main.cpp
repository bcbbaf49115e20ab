// Runs the library's restore, snapshots, saves, retention and resharding for Llama 3 70B on
// thousands of ranks, which are threads with tiny payloads, and reports what each phase costs a
// rank.
//
// Processor time, memory, bytes and requests are measured. The longest chain is modelled: from the
// ranks' processor time, and the latencies of network.hpp and modelled_s3.hpp. A wait for a timer
// takes no modelled time.
#include <fmt/core.h>

#include <cstddef>

#include <stint/launch/guarded_main.hpp>

#include "scenario.hpp"

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const scale::settings given{{argv + 1, static_cast<std::size_t>(argc - 1)}};
    scale::json all{{"ranks", given.ranks},
                    {"lost", given.lost},
                    {"layout", given.layout},
                    {"tensors", given.job().tensors.size()},
                    {"regroup_s", given.regroup_ms / 1e3}};
    if (!given.is_json) scale::print_heading();
    scale::scenario life{given, [&](const scale::json& phase) {
                           all["phases"].push_back(phase);
                           if (!given.is_json) scale::print_row(phase);
                         }};
    life.run_job();
    life.run_checkpointers();
    if (given.is_json) fmt::print("{}\n", all.dump());
  });
}
