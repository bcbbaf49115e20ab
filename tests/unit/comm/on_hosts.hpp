#pragma once

#include <functional>
#include <string>

#include "comm_traffic.hpp"
#include "support.hpp"

namespace test {

/// One rank for each of the `letters`, as `layout_of` reads them.
inline void on_hosts(const std::string& letters, const std::function<void(stint::host&)>& body,
                     stint::seconds timeout = stint::seconds{60}) {
  const scratch_dir dir;
  const auto ranks = layout_of(letters);
  const auto size = static_cast<int>(ranks.size());
  on_ranks(size, [&](int rank) {
    auto setup = stint::bootstrap_through(dir.store(), rank, size);
    setup.host = ranks[static_cast<std::size_t>(rank)].host;
    setup.domain = ranks[static_cast<std::size_t>(rank)].domain;
    setup.timeout = timeout;
    stint::host comm{setup};
    body(comm);
  });
}

}  // namespace test
