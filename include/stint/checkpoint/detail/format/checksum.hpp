#pragma once

#include <xxhash.h>

#include <cstddef>
#include <span>
#include <string>

#include <stint/core/detail/hash.hpp>
#include <stint/core/detail/random.hpp>

namespace stint::detail {

/// XXH3-64, spelled as `xxhsum -H3` does.
inline std::string checksum(std::span<const std::byte> bytes) {
  XXH64_canonical_t canonical{};
  XXH64_canonicalFromHash(&canonical, hash_of(bytes));
  return to_hex(std::as_bytes(std::span{canonical.digest}));
}

}  // namespace stint::detail
