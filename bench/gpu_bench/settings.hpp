#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "common/backend.hpp"

// What all of gpu_bench's measures take and give.
namespace gpu_bench {

using stint::detail::time_taken;

/// Seconds, by the name of their series.
using samples = std::map<std::string, std::vector<double>>;

/// The environment's options, for a job that leaves the disk alone.
inline stint::options job_options() {
  auto options = stint::options::from_environment();
  options.checkpoint_every = 0;
  options.checkpoint_at_finish = false;
  return options;
}

struct settings {
  std::size_t bytes;  ///< Of the state, or of a collective.
  stint::seconds step;
  int rounds;  ///< Each measure makes one more beforehand, to warm up.
  stint::options job = job_options();
  stint::cuda gpu = stint::cuda::for_local_rank(job.local_rank);
};

inline void require(bool holds, const char* call) {
  if (!holds) throw stint::error{std::string{call} + " failed"};
}

}  // namespace gpu_bench
