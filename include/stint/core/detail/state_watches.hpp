#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include <stint/core/view.hpp>

// How a job notices that a state no longer describes the program's data: a vector in it has
// other memory, or a sampler is missing from it.
namespace stint::detail {

/// Lets a job notice that a `std::vector` in the state has outgrown or exchanged its memory.
///
/// The vector object may have been moved or destroyed, which does its elements no harm, and then
/// anything can be at its address. So the object's three pointers are only ever read through the
/// kernel, and changed pointers count only with evidence that they are still the vector's.
class vector_watch {
 public:
  vector_watch(const void* vector, const_view elements)
      : vector_{vector},
        bytes_{elements.bytes()},
        added_{read_pointers()},
        first_bytes_{first_bytes_at(added_.begin)} {}

  /// Call at a restore. A vector that is in place then is not a temporary of the program's set-up.
  void note_if_in_place() {
    is_lasting_ = is_lasting_ || (bytes_ > 0 && read_pointers() == added_);
  }
  bool is_lasting() const { return is_lasting_; }

  /// The vector's elements if they are no longer the ones that were added, and otherwise null.
  const void* other_memory() const {
    const auto now = read_pointers();
    if (bytes_ == 0 || now.end <= now.begin || now.limit < now.end) return nullptr;
    const auto* memory = std::bit_cast<const void*>(now.begin);
    const auto bytes = now.end - now.begin;
    if (now.begin == added_.begin) {
      return now.limit == added_.limit && bytes > bytes_ ? memory : nullptr;
    }
    char first = 0;
    if (!read(memory, &first, 1)) return nullptr;
    const bool has_grown = bytes > bytes_ && first_bytes_at(now.begin) == first_bytes_;
    return is_lasting_ || bytes == bytes_ || has_grown ? memory : nullptr;
  }

 private:
  struct pointers {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    std::uintptr_t limit = 0;

    bool operator==(const pointers&) const = default;
  };
  using excerpt = std::array<std::byte, 64>;

  static bool read(const void* source, void* target, std::size_t bytes) {
    const iovec into{target, bytes};
    const iovec from{const_cast<void*>(source), bytes};
    return ::process_vm_readv(::getpid(), &into, 1, &from, 1, 0) > 0;
  }

  pointers read_pointers() const {
    pointers found;
    return read(vector_, &found, sizeof found) ? found : pointers{};
  }

  excerpt first_bytes_at(std::uintptr_t address) const {
    excerpt bytes{};
    read(std::bit_cast<const void*>(address), bytes.data(), std::min(bytes_, bytes.size()));
    return bytes;
  }

  const void* vector_;
  std::size_t bytes_;
  pointers added_;
  excerpt first_bytes_;
  bool is_lasting_ = false;
};

/// Lets a job notice a sampler that the training loop uses but has not added to its state. Nothing
/// else connects the two, so each thread keeps a count of its commits for samplers to look at.
struct unsaved_cursors {
  std::int64_t commits = 0;
  /// The last value of `commits` at which such a sampler gave a batch in two steps running.
  std::int64_t last_seen = -1;

  static unsaved_cursors& of_this_thread() {
    static thread_local constinit unsaved_cursors mine;
    return mine;
  }
};

}  // namespace stint::detail
