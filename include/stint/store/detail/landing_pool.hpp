#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include <stint/core/detail/posix.hpp>

namespace stint::detail {

/// Memory for bytes on their way from a store. It is kept between reads, since new pages cost about
/// as much as decrypting them. Any thread may borrow.
class landing_pool {
 public:
  static constexpr std::size_t capacity = std::size_t{8} << 20U;

  class loan {
   public:
    explicit loan(landing_pool& pool) : pool_{&pool}, pages_{pool.take()} {}
    loan(const loan&) = delete;
    loan& operator=(const loan&) = delete;
    ~loan() { pool_->put_back(std::move(pages_)); }

    std::span<std::byte> bytes() const { return {pages_.get(), capacity}; }

   private:
    landing_pool* pool_;
    std::shared_ptr<std::byte> pages_;
  };

  landing_pool() { idle_.reserve(most_kept); }

 private:
  static constexpr std::size_t most_kept = 8;

  std::shared_ptr<std::byte> take() {
    const std::scoped_lock lock{mutex_};
    if (idle_.empty()) return map_huge_pages(capacity);
    auto pages = std::move(idle_.back());
    idle_.pop_back();
    return pages;
  }

  void put_back(std::shared_ptr<std::byte> pages) noexcept {
    const std::scoped_lock lock{mutex_};
    if (idle_.size() < most_kept) idle_.push_back(std::move(pages));
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<std::byte>> idle_;
};

}  // namespace stint::detail
