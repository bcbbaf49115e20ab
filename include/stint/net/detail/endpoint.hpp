#pragma once

#include <cstdint>
#include <string>

namespace stint::detail {

/// Random, so never reused by a replacement. Zero is nobody.
using process_id = std::uint64_t;

struct endpoint {
  process_id id = 0;
  std::string ip{};
  int port = 0;
};

}  // namespace stint::detail
