#pragma once

#include <stint/control/commands.hpp>
#include <stint/elastic/recovery.hpp>
#include <stint/health/corruption.hpp>
#include <stint/health/monitoring.hpp>
#include <stint/job/options.hpp>

namespace stint::components {

/// What a job has unless it is given a list.
inline component_list standard(const options& setup) {
  component_list all;
  for (const auto& each :
       {watchdog(setup), health(setup.health), corruption(setup.health), recovery(),
        snapshots(setup), checkpointing(setup), commands(), metrics(setup)}) {
    all += each;
  }
  return all;
}

}  // namespace stint::components
