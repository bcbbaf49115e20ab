#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace stint::detail {

/// Bytes of one process that another on its machine can copy in one pass, where the kernel lets it.
struct memory_window {
  std::int64_t pid = 0;
  const std::byte* start = nullptr;
  std::uint64_t bytes = 0;
  /// A random number and its address. Its owner changes it before the bytes. So finding it after
  /// them shows that they were still on offer, that the pid means the same process to both, and
  /// that no emulator has moved its memory.
  const void* token_address = nullptr;
  std::uint64_t token = 0;

  static memory_window onto(std::span<const std::byte> shown,
                            const std::atomic<std::uint64_t>& token) {
    return {::getpid(), shown.data(), shown.size(), &token, token};
  }

  bool copy_to(std::span<std::byte> into) const {
    std::uint64_t found = 0;
    const std::array here{iovec{into.data(), into.size()}, iovec{&found, sizeof found}};
    const std::array there{iovec{const_cast<std::byte*>(start), bytes},
                           iovec{const_cast<void*>(token_address), sizeof found}};
    return bytes == into.size() &&
           ::process_vm_readv(static_cast<pid_t>(pid), here.data(), 2, there.data(), 2, 0) ==
               static_cast<ssize_t>(bytes + sizeof found) &&
           found == token;
  }
};

}  // namespace stint::detail
