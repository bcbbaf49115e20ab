#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "processes.hpp"

namespace test {

/// Takes processes through memberships, each a list of processes in rank order, and gives each
/// communicator to the next. `before_abort` runs on all members but the last membership's.
inline void check_resizes(rank_process& self, const std::vector<std::vector<int>>& memberships,
                          const std::vector<std::string>& origins,
                          const std::function<void(stint::nccl&, gpu_number&)>& before_abort = {}) {
  gpu_number number{self.gpu()};
  std::optional<stint::nccl> previous;
  for (std::size_t i = 0; i < memberships.size(); ++i) {
    CAPTURE(i);
    const auto& members = memberships[i];
    const auto rank = std::ranges::find(members, self.rank()) - members.begin();
    if (rank == std::ssize(members)) {
      self.meet();
      self.meet();
      continue;
    }
    auto setup = self.regrouped(std::to_string(i), int(rank), int(members.size()));
    setup.may_grow = true;
    setup.settings = self.setup.settings;
    setup.generation = std::int64_t(i) + 1;
    stint::nccl comm{setup, self.gpu(), std::exchange(previous, std::nullopt)};
    CHECK(comm.origin() == origins[i]);
    number.set(comm.rank());
    comm.broadcast(number.data.view(), comm.size() - 1, number.stream);
    CHECK(number.get() == comm.size() - 1);
    CHECK(number.sum(comm) == comm.size());
    self.meet();
    if (before_abort && i + 1 < memberships.size()) before_abort(comm, number);
    comm.abort();
    CHECK_FAILS(stint::regroup, "aborted", comm.wait());
    previous = std::move(comm);
    self.meet();
  }
}

inline bool nccl_is_at_least(int wanted) {
  int version = 0;
  ncclGetVersion(&version);
  return version >= wanted;
}

/// Leaves a collective of the first rank's waiting for the others.
inline void leave_one_waiting(stint::nccl& comm, gpu_number& number) {
  if (comm.rank() == 0) number.start_sum(comm);
}

}  // namespace test
