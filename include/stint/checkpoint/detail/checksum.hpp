#pragma once

#include <xxhash.h>

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/restore_plan.hpp>
#include <stint/core/detail/random.hpp>

namespace stint::detail {

/// XXH3-64, spelled as `xxhsum -H3` does.
inline std::string checksum(std::span<const std::byte> bytes) {
  XXH64_canonical_t canonical{};
  XXH64_canonicalFromHash(&canonical, XXH3_64bits(bytes.data(), bytes.size()));
  return to_hex(std::as_bytes(std::span{canonical.digest}));
}

inline std::vector<std::string> chunk_checksums(std::span<const std::byte> bytes) {
  std::vector<std::string> sums(chunks_in(bytes.size()));
  for (std::size_t i = 0; i < sums.size(); ++i) {
    sums[i] = checksum(bytes.subspan(i * chunk_bytes, size_of_chunk(i, bytes.size())));
  }
  return sums;
}

}  // namespace stint::detail
