#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cstdint>

#include <stint/core/view.hpp>

namespace stint::detail {

/// Tells whether a `std::vector` has been given other memory of the same size, as by an assignment
/// or a swap. The vector itself may have been moved or destroyed, which does its elements no harm.
/// So it is only ever read through the kernel, as the two pointers that it begins with.
class vector_watch {
 public:
  vector_watch(const void* vector, const_view elements)
      : vector_{vector},
        begin_{reinterpret_cast<std::uintptr_t>(elements.data())},
        bytes_{elements.bytes()} {}

  bool is_in_place() const { return look() == pointers{begin_, begin_ + bytes_}; }

  bool has_other_memory() const {
    const auto [begin, end] = look();
    return begin != begin_ && bytes_ > 0 && end - begin == bytes_;
  }

 private:
  using pointers = std::array<std::uintptr_t, 2>;

  pointers look() const {
    pointers found{};
    const iovec into{found.data(), sizeof found};
    const iovec from{const_cast<void*>(vector_), sizeof found};
    return ::process_vm_readv(::getpid(), &into, 1, &from, 1, 0) > 0 ? found : pointers{};
  }

  const void* vector_;
  std::uintptr_t begin_;
  std::size_t bytes_;
};

}  // namespace stint::detail
