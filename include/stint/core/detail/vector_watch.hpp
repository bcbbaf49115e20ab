#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstdint>

#include <stint/core/view.hpp>

namespace stint::detail {

/// Tells whether a `std::vector` has been given other memory of the same size, as by an assignment
/// or a swap. The vector itself may have been moved or destroyed, which does its elements no harm.
/// So it is only ever read through the kernel, as the three pointers that it consists of.
class vector_watch {
 public:
  vector_watch(const void* vector, const_view elements)
      : vector_{vector},
        begin_{reinterpret_cast<std::uintptr_t>(elements.data())},
        bytes_{elements.bytes()} {}

  bool is_in_place() const {
    const auto [begin, end, limit] = look();
    return begin == begin_ && end == begin_ + bytes_;
  }

  /// Null if it has none.
  const void* other_memory() const {
    const auto [begin, end, limit] = look();
    if (begin == begin_ || bytes_ == 0 || end - begin != bytes_ || limit < end) return nullptr;
    const auto* memory = std::bit_cast<const void*>(begin);
    char first = 0;
    return read(memory, &first, 1) ? memory : nullptr;
  }

 private:
  using pointers = std::array<std::uintptr_t, 3>;

  static bool read(const void* source, void* target, std::size_t bytes) {
    const iovec into{target, bytes};
    const iovec from{const_cast<void*>(source), bytes};
    return ::process_vm_readv(::getpid(), &into, 1, &from, 1, 0) > 0;
  }

  pointers look() const {
    pointers found{};
    return read(vector_, found.data(), sizeof found) ? found : pointers{};
  }

  const void* vector_;
  std::uintptr_t begin_;
  std::size_t bytes_;
};

}  // namespace stint::detail
