#pragma once

#include <cstdint>
#include <string>

namespace stint::detail {

/// Names a process. It is random, so a replacement never reuses one. Zero means nobody.
using process_id = std::uint64_t;

/// A process, and the address at which its `transport` listens.
struct endpoint {
  process_id id = 0;
  std::string ip{};
  int port = 0;
};

}  // namespace stint::detail
