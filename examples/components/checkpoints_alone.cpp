// A job with one component. It saves checkpoints, and a process that joins starts from one. Nothing
// else runs: no healing, snapshots, watchdog or health checks.
#include "line_fit.hpp"

int main() {
  return stint::guarded_main([] {
    line_fit model;
    const auto options = stint::options::from_environment();
    stint::job<stint::host> job{options, stint::components::checkpointing(options)};
    job.run([&](auto& gen) { model.train(gen); });
  });
}
