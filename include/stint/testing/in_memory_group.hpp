#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <utility>

#include <stint/elastic/control_group.hpp>
#include <stint/testing/detail/store_suite.hpp>

namespace stint::testing {

/// A control group whose ranks are threads of one process, for testing a component without a job.
/// Rank 0 is the coordinator.
class in_memory_group final : public control_group {
 public:
  /// Runs `body` for each rank on a thread of its own, and rethrows the first failure. A rank that
  /// has returned or thrown counts as dead, so the others' next agreement throws `regroup`.
  static void run(int size, const std::function<void(control_group&)>& body) {
    meeting shared;
    std::exception_ptr first_failure;
    detail::on_threads(size, [&](int rank) {
      const auto failure = detail::exception_from([&] {
        in_memory_group group{{rank, size}, shared};
        body(group);
      });
      const std::scoped_lock lock{shared.mutex};
      if (!first_failure) first_failure = failure;
      shared.has_lost_rank = true;
      shared.changed.notify_all();
    });
    if (first_failure) std::rethrow_exception(first_failure);
  }

 private:
  struct meeting {
    std::mutex mutex;
    std::condition_variable changed;
    std::int64_t rounds = 0;
    int arrived = 0;
    bool has_lost_rank = false;
    detail::vote_set open;
    detail::vote_set last;
  };

  in_memory_group(position place, meeting& shared) : control_group{place, 0}, shared_{&shared} {}

  detail::vote_set exchange(detail::vote_set mine, detail::round_kind /*kind*/) override {
    auto& all = *shared_;
    std::unique_lock lock{all.mutex};
    const auto before = all.rounds;
    all.open.merge(mine);
    if (!all.has_lost_rank && ++all.arrived == size()) {
      all.last = std::exchange(all.open, {});
      all.last.drop_if_too_large();
      all.arrived = 0;
      ++all.rounds;
      all.changed.notify_all();
    }
    all.changed.wait(lock, [&] { return all.rounds > before || all.has_lost_rank; });
    if (all.rounds == before) throw regroup{"a rank has left"};
    return all.last.cut_to(rank());
  }

  meeting* shared_;
};

}  // namespace stint::testing
