#pragma once

#include <cstddef>
#include <memory>

namespace stint::detail {

/// Memory that grows to the largest size that is asked of it, with a quarter to spare, so that
/// sizes which vary a little from step to step soon cause no allocation.
class scratch_memory {
 public:
  std::byte* data() const { return memory_.get(); }
  bool fits(std::size_t bytes) const { return bytes <= capacity_; }

  /// Growing frees the old contents, so no queued work may use them.
  template <class Allocate>
  void reserve(std::size_t bytes, Allocate allocate) {
    if (fits(bytes)) return;
    *this = {};
    memory_ = allocate(bytes + bytes / 4);
    capacity_ = bytes + bytes / 4;
  }

 private:
  std::shared_ptr<std::byte> memory_;
  std::size_t capacity_ = 0;
};

}  // namespace stint::detail
