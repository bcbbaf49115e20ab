#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <stint/data/detail/token_file.hpp>

namespace stint::detail {

/// A range of bytes in one of a data set's files.
struct excerpt {
  std::size_t file = 0;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// The parts of a data set that are hashed to notice a change beyond the files' heads. They are
/// spread evenly over the files and within each. One is at the end of each chosen file, where an
/// unfinished copy differs. Checkpoints hold the hash, so this choice is part of their format.
inline std::vector<excerpt> choose_excerpts(const std::vector<token_file>& files) {
  constexpr std::size_t most = 64;
  constexpr std::uint64_t longest = std::uint64_t{32} << 10U;
  const auto chosen = std::min(files.size(), most);
  std::vector<excerpt> excerpts;
  for (std::size_t i = 1; i <= chosen; ++i) {
    const auto file = i * files.size() / chosen - 1;
    const auto parts = most / chosen;
    std::uint64_t covered = head_bytes;
    for (std::size_t part = 1; part <= parts; ++part) {
      const auto end = files[file].bytes() * part / parts;
      if (end <= covered) continue;
      const auto bytes = std::min(end - covered, longest);
      excerpts.push_back({file, end - bytes, bytes});
      covered = end;
    }
  }
  return excerpts;
}

}  // namespace stint::detail
