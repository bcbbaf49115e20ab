#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include <stint/core/dtype.hpp>
#include <stint/device/device.hpp>

namespace stint {

/// Owns uninitialised elements in a device's memory. As a contiguous range, it converts to a view.
template <element T>
class buffer {
 public:
  template <device Device>
  buffer(const Device& where, std::size_t count)
      : buffer{where.allocate(count * sizeof(T)), count} {}

  /// Takes memory from another allocator.
  buffer(std::shared_ptr<std::byte> memory, std::size_t count)
      : memory_{std::move(memory)}, count_{count} {}

  buffer(buffer&& other) noexcept
      : memory_{std::move(other.memory_)}, count_{std::exchange(other.count_, 0)} {}

  buffer& operator=(buffer&& other) noexcept {
    std::swap(memory_, other.memory_);
    std::swap(count_, other.count_);
    return *this;
  }

  ~buffer() = default;

  T* data() const { return reinterpret_cast<T*>(memory_.get()); }
  std::size_t size() const { return count_; }
  T* begin() const { return data(); }
  T* end() const { return data() + count_; }

 private:
  std::shared_ptr<std::byte> memory_;
  std::size_t count_;
};

}  // namespace stint
