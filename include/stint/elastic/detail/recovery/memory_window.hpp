#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace stint::detail {

/// Bytes of one process that another on its machine can copy in one pass, where the kernel lets it.
struct memory_window {
  std::int64_t pid = 0;
  /// A random number and its address. Its owner changes it before the bytes. So finding it after
  /// them shows that they were still on offer, that the pid means the same process to both, and
  /// that no emulator has moved its memory.
  std::uintptr_t token_address = 0;
  std::uint64_t token = 0;
  std::vector<std::pair<std::uintptr_t, std::size_t>> ranges{};  ///< Each an address and a size.

  static memory_window onto(std::span<const std::span<std::byte>> shown,
                            const std::atomic<std::uint64_t>& token) {
    memory_window window{::getpid(), std::bit_cast<std::uintptr_t>(&token), token};
    auto& ranges = window.ranges;
    for (const auto each : shown) {
      const auto start = std::bit_cast<std::uintptr_t>(each.data());
      if (ranges.empty() || ranges.back().first + ranges.back().second != start)
        ranges.emplace_back(start, 0);
      ranges.back().second += each.size();
    }
    return window;
  }

  bool copy_to(std::span<std::byte> into) const {
    for (std::span left{ranges}; !left.empty();) {
      std::vector<iovec> there;
      std::size_t bytes = 0;
      for (const auto& [start, size] :
           left.first(std::min<std::size_t>(left.size(), IOV_MAX - 1))) {
        there.push_back({std::bit_cast<void*>(start), size});
        bytes += size;
      }
      left = left.subspan(there.size());
      std::uint64_t found = 0;
      const std::array here{iovec{into.data(), bytes}, iovec{&found, sizeof found}};
      there.push_back({std::bit_cast<void*>(token_address), sizeof found});
      if (bytes > into.size() ||
          ::process_vm_readv(static_cast<pid_t>(pid), here.data(), 2, there.data(), there.size(),
                             0) != static_cast<ssize_t>(bytes + sizeof found) ||
          found != token) {
        return false;
      }
      into = into.subspan(bytes);
    }
    return into.empty();
  }
};

template <class Io>
void fields(Io io, memory_window& window) {
  io("pid", window.pid);
  io("token_address", window.token_address);
  io("token", window.token);
  io("ranges", window.ranges);
}

}  // namespace stint::detail
