#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/posix.hpp>

// What an `encrypted_store` keeps in memory from one call to the next.
namespace stint::detail {

/// Keeps the most recently used values by name, such as keys and headers. Any thread may call.
template <class Value>
class lru_cache {
 public:
  using pointer = std::shared_ptr<const Value>;

  explicit lru_cache(std::size_t capacity) : capacity_{capacity} {}

  pointer find(const std::string& name) {
    const std::scoped_lock lock{mutex_};
    const auto found = entries_.find(name);
    if (found == entries_.end()) return nullptr;
    found->second.used = ++uses_;
    return found->second.value;
  }

  pointer keep(const std::string& name, Value value) {
    auto kept = std::make_shared<const Value>(std::move(value));
    const std::scoped_lock lock{mutex_};
    entries_[name] = {kept, ++uses_};
    if (entries_.size() > capacity_) {
      entries_.erase(std::ranges::min_element(entries_, {},
                                              [](const auto& each) { return each.second.used; }));
    }
    return kept;
  }

  void forget(const std::string& name) {
    const std::scoped_lock lock{mutex_};
    entries_.erase(name);
  }

 private:
  struct entry {
    pointer value;
    std::uint64_t used = 0;
  };

  std::size_t capacity_;
  std::mutex mutex_;
  std::map<std::string, entry> entries_;
  std::uint64_t uses_ = 0;
};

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
