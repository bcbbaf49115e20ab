#pragma once

#include <cstddef>
#include <span>

namespace stint::detail {

/// Bytes that are contiguous both in a donor rank's device memory and in this rank's, so that
/// recovery can move them as one message of the communicator.
struct direct_run {
  int donor = 0;
  std::size_t index = 0;   ///< Among the donor's blocks.
  std::size_t offset = 0;  ///< In that block.
  std::span<std::byte> to{};
};

}  // namespace stint::detail
