#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <stint/core/detail/posix.hpp>

namespace stint::detail {

/// Buffers for the ciphertext that an `encrypted_store` reads. They are reused, since new pages
/// cost about as much as decrypting them. Any thread may borrow.
class buffer_pool {
 public:
  static constexpr std::size_t capacity = std::size_t{8} << 20U;

  buffer_pool() { idle_.reserve(most_kept); }

  /// A buffer of `capacity` bytes, which returns to the pool when the result is destroyed.
  std::shared_ptr<std::byte> borrow() {
    std::unique_lock lock{mutex_};
    const auto pages = idle_.empty() ? map_huge_pages(capacity) : idle_.back();
    if (!idle_.empty()) idle_.pop_back();
    lock.unlock();
    return {pages.get(), [this, pages](std::byte* /*same*/) {
              const std::scoped_lock returning{mutex_};
              if (idle_.size() < most_kept) idle_.push_back(pages);
            }};
  }

 private:
  static constexpr std::size_t most_kept = 8;

  std::mutex mutex_;
  std::vector<std::shared_ptr<std::byte>> idle_;
};

}  // namespace stint::detail
