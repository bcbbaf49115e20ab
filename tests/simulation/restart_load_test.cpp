// The load that a job's processes put on the store while they wait for a lost job to fall silent.
#include <doctest/doctest.h>

#include <list>

#include "machine.hpp"

namespace simulation {
namespace {

/// A process that only joins.
class joiner final : public machine {
 public:
  using machine::machine;

 private:
  void generation_began(const local_view& /*view*/) override {}
  void ended(std::int64_t /*generation*/, const fault& /*why*/, bool /*should_report*/) override {}
  void vote_decided(const std::optional<vote_set>& /*votes*/) override {}
  void section_changed(bool /*anybody*/) override {}
  void must_save(const save_request& /*request*/) override {}
  void finished() override {}
  void failed(const std::exception_ptr& why) override { std::rethrow_exception(why); }
  void must_restart(const std::string& why) override { throw stint::error{why}; }
  void report(stint::event /*news*/) override {}
};

struct restart {
  double requests_per_second = 0;  ///< While all wait.
  double seconds = 0;              ///< Until the next generation is sealed.
  int ranks = 0;                   ///< Of that generation.
};

/// The old processes are dead, which the new ones cannot prove. So those wait for 30 s.
restart restart_of(int ranks) {
  universe job{1, bug::none};
  job.shape.ranks = ranks;
  std::list<joiner> processes;
  const auto add_process = [&]() -> joiner& {
    auto& added = processes.emplace_back(job, processes.size() + 1, 0, job.shape);
    job.machines[added.id] = &added;
    return added;
  };
  int requests = 0;
  job.store.next_fault = [&](bool /*creates*/) {
    ++requests;
    return store_fault::none;
  };
  auto& lost = add_process();
  const generation_records records{job.store};
  records.try_claim({1, lost.self});
  records.try_seal({1, {{lost.self, 1}}});
  records.beat({1, lost.self});
  lost.die();
  for (int i = 0; i < ranks; ++i) add_process().boot();

  while (job.time.elapsed() < 5) job.time.run_next();
  requests = 0;
  while (job.time.elapsed() < 25) job.time.run_next();
  const double rate = requests / 20.0;
  while (job.sealed.empty() && job.time.elapsed() < 200) job.time.run_next();
  REQUIRE(job.sealed.size() == 1);
  return {rate, job.time.elapsed(), job.sealed.begin()->second.size()};
}

TEST_CASE("waiting processes put a bounded load on the store, and all get into one generation") {
  for (const int ranks : {8, 1152, 4608}) {
    CAPTURE(ranks);
    const auto found = restart_of(ranks);
    MESSAGE(found.requests_per_second, " requests a second; sealed after ", found.seconds, " s");
    CHECK(found.requests_per_second <= std::min(4.1 * ranks, 2050.0));
    CHECK(found.ranks == ranks);
    // The silence, and then one turn at the store for each process.
    CHECK(found.seconds < 30.5 + ranks / 1000.0);
  }
}

}  // namespace
}  // namespace simulation
