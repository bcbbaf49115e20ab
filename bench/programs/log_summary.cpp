// log_summary_bench RUN_DIR SECONDS: updates the summary of a run's log once, as a job's
// coordinator would that many seconds after its last update.
#include <string>

#include <stint/launch/guarded_main.hpp>
#include <stint/metrics/ledger.hpp>
#include <stint/store/directory.hpp>

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    if (argc != 3) throw stint::config_error{"usage: log_summary_bench RUN_DIR SECONDS"};
    stint::detail::update_summary(stint::directory_store::existing(argv[1]),
                                  stint::seconds{std::stod(argv[2])});
  });
}
