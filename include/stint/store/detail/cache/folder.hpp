#pragma once

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <filesystem>
#include <functional>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include <stint/core/detail/hash.hpp>
#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/core/time.hpp>
#include <stint/store/detail/bytes.hpp>

// What a `cached_store` keeps on its disk: a folder with one file for each block.
namespace stint::detail {

/// One cached block of an object. Its file is made of pages that each end in a checksum of their
/// bytes and position. Every read verifies the pages, so a half-written, stale or damaged file is
/// only a cache miss, and nothing has to be synced or renamed.
struct cache_block {
  std::string name;
  std::uint64_t start = 0;  ///< In the object.
  std::size_t size = 0;

  static constexpr std::size_t page = std::size_t{64} << 10U;

  static constexpr std::uint64_t file_size(std::uint64_t bytes) {
    return bytes + (bytes + page - 1) / page * sizeof(XXH64_hash_t);
  }

  /// Copies this block's share of `into`, which is the object from `offset` on. False on a miss.
  bool read(int file, std::uint64_t offset, std::span<std::byte> into) const {
    std::vector<std::byte> buffer(page);
    const auto end = std::min<std::uint64_t>(size, offset + into.size() - start);
    for (auto at = (std::max(offset, start) - start) / page * page; at < end; at += page) {
      const auto bytes = std::span{buffer}.first(std::min(page, size - at));
      XXH64_hash_t expected = 0;
      if (!transfer(&::preadv, file, at, bytes, expected) || checksum(at, bytes) != expected) {
        return false;
      }
      copy_overlap(bytes, start + at, into, offset);
    }
    mark_used(file);
    return true;
  }

  bool write(int file, std::span<std::byte> contents) const {
    for (std::size_t at = 0; at < size; at += page) {
      const auto bytes = contents.subspan(at, std::min(page, size - at));
      auto sum = checksum(at, bytes);
      if (!transfer(&::pwritev, file, at, bytes, sum)) return false;
    }
    mark_used(file);
    return true;
  }

 private:
  template <class Call>
  static bool transfer(Call call, int file, std::uint64_t at, std::span<std::byte> bytes,
                       XXH64_hash_t& sum) {
    const std::array<iovec, 2> parts{{{bytes.data(), bytes.size()}, {&sum, sizeof sum}}};
    return call(file, parts.data(), 2, static_cast<off_t>(file_size(at))) ==
           static_cast<ssize_t>(bytes.size() + sizeof sum);
  }

  XXH64_hash_t checksum(std::uint64_t at, std::span<const std::byte> bytes) const {
    return hash_of(bytes) ^ XXH3_64bits_withSeed(name.data(), name.size(), at);
  }

  /// Sets the time by which blocks are evicted. The kernel's own timestamps are too coarse.
  static void mark_used(int file) {
    timespec now{};
    ::clock_gettime(CLOCK_REALTIME, &now);
    const std::array times{now, now};
    ::futimens(file, times.data());
  }
};

/// The cache's disk cannot be used now. `cached_reader` catches this and reads past the cache.
struct cache_problem : error {
  using error::error;
};

/// Another process holds a lock, and may be frozen.
struct cache_busy : cache_problem {
  using cache_problem::cache_problem;
};

/// The folder with one user's cached blocks, opened for one read. Processes exclude each other by
/// locking bytes of the file `ledger`, and the kernel unlocks those when a process dies. The ledger
/// holds the space in use. Space is recorded before it is taken, so a crash can only leave the sum
/// too high, until the next recount.
class cache_folder {
 public:
  cache_folder(const std::string& parent, std::uint64_t capacity, seconds lock_timeout)
      : path_{fmt::format("{}/stint-{}", parent, ::geteuid())},
        capacity_{capacity},
        lock_timeout_{lock_timeout},
        folder_{open_folder()} {
    if (!folder_) {
      std::error_code reported_below;
      std::filesystem::create_directories(parent, reported_below);
      if (::mkdir(path_.c_str(), 0700) != 0 && errno != EEXIST) fail("make it");
      folder_ = open_folder();
    }
    struct stat status{};
    if (!folder_ || ::fstat(folder_.get(), &status) != 0) fail("open it");
    if (status.st_uid != ::geteuid() || (status.st_mode & 077U) != 0) {
      throw cache_problem{fmt::format("the cache {} is not private to this user", path_)};
    }
  }

  static constexpr std::uint64_t space_for(std::uint64_t block_bytes) {
    return round_up(cache_block::file_size(block_bytes), disk_unit);
  }

  bool read(const cache_block& block, std::uint64_t offset, std::span<std::byte> into) const {
    const auto file = open(block.name, O_RDONLY);
    return file && block.read(file.get(), offset, into);
  }

  /// Locks a block against other processes' fetches, until the result is destroyed.
  auto claim(const cache_block& block) {
    return lock(static_cast<off_t>(XXH3_64bits(block.name.data(), block.name.size()) / 4 + 1));
  }

  /// Creates the file of a claimed block and reserves its space, evicting other blocks if need be.
  unique_fd allocate(const cache_block& block) {
    const auto ledger_lock = lock(0);
    discard(block);
    const auto space = space_for(block.size);
    auto used = recorded_use();
    if (used > capacity_ - space) used = make_room(space, capacity_);
    for (bool again = false;; again = true) {
      record_use(used + space);
      auto file = open(block.name, O_WRONLY | O_CREAT | O_EXCL);
      const auto size = static_cast<off_t>(cache_block::file_size(block.size));
      const int code = file ? ::posix_fallocate(file.get(), 0, size) : errno;
      if (code == 0) return file;
      discard(block);
      if (again || (code != ENOSPC && code != EDQUOT)) fail("add a block", code);
      used = make_room(space, used);  // The disk has less room than the cache may take.
    }
  }

  void write(const cache_block& block, const unique_fd& file, std::span<std::byte> bytes) const {
    if (!block.write(file.get(), bytes)) fail("write a block");
  }

  void discard(const cache_block& block) const { ::unlinkat(folder_.get(), block.name.c_str(), 0); }

 private:
  static constexpr std::size_t disk_unit = 4096;
  static constexpr const char* ledger_name = "ledger";

  unique_fd open_folder() const {
    return unique_fd{::open(path_.c_str(), O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)};
  }

  unique_fd open(const std::string& name, int flags) const {
    return unique_fd{::openat(folder_.get(), name.c_str(), flags | O_CLOEXEC, 0600)};
  }

  bool set_lock(off_t byte, short type) const {
    struct flock range{};
    range.l_type = type;
    range.l_start = byte;
    range.l_len = 1;
    return ::fcntl(ledger_.get(), F_OFD_SETLK, &range) == 0;
  }

  /// Locks one byte of the ledger. It polls, since the kernel's wait has no deadline.
  scope_exit<std::function<void()>> lock(off_t byte) {
    if (!ledger_) ledger_ = open(ledger_name, O_RDWR | O_CREAT);
    if (!ledger_) fail("open its ledger");
    const auto deadline = deadline_after(lock_timeout_);
    for (seconds pause{100e-6}; !set_lock(byte, F_WRLCK);) {
      if (errno != EAGAIN && errno != EACCES) fail("lock its ledger");
      if (clock::now() >= deadline) {
        throw cache_busy{fmt::format("another process keeps the cache {} locked", path_)};
      }
      std::this_thread::sleep_for(pause);
      pause = std::min(2 * pause, seconds{4e-3});
    }
    return scope_exit<std::function<void()>>{[this, byte] { set_lock(byte, F_UNLCK); }};
  }

  /// The bytes in use. More than any capacity if the ledger is new or damaged, to force a recount.
  std::uint64_t recorded_use() const {
    std::array<std::uint64_t, 2> entry{};
    const bool whole = ::pread(ledger_.get(), entry.data(), sizeof entry, 0) == sizeof entry;
    return whole && entry[0] == ~entry[1] ? entry[0] : UINT64_MAX;
  }

  void record_use(std::uint64_t bytes) const {
    const std::array entry{bytes, ~bytes};
    if (::pwrite(ledger_.get(), entry.data(), sizeof entry, 0) < 0) fail("write its ledger");
  }

  /// Recounts, drops the least recently used blocks until `space` fits under `limit`, and returns
  /// what is still in use. It frees a sixteenth more, so that recounts are rare.
  std::uint64_t make_room(std::uint64_t space, std::uint64_t limit) const {
    std::vector<std::tuple<time_t, long, std::uint64_t, std::string>> oldest_first;
    std::uint64_t used = 0;
    std::error_code problem;
    for (auto& name : names_in(path_, &problem)) {
      struct stat status{};
      if (name == ledger_name || ::fstatat(folder_.get(), name.c_str(), &status, 0) != 0) continue;
      const auto bytes = round_up(static_cast<std::size_t>(status.st_size), disk_unit);
      used += bytes;
      oldest_first.emplace_back(status.st_mtim.tv_sec, status.st_mtim.tv_nsec, bytes,
                                std::move(name));
    }
    if (problem) fail("list it", problem.value());
    std::ranges::sort(oldest_first);
    for (const auto& [second, nanosecond, bytes, name] : oldest_first) {
      if (used + space <= limit - limit / 16) break;
      if (::unlinkat(folder_.get(), name.c_str(), 0) != 0 && errno != ENOENT) fail("drop a block");
      used -= bytes;
    }
    return used;
  }

  [[noreturn]] void fail(const char* action, int code = errno) const {
    throw cache_problem{
        fmt::format("the cache {}: cannot {}: {}", path_, action, errno_text(code))};
  }

  std::string path_;
  std::uint64_t capacity_;
  seconds lock_timeout_;
  unique_fd folder_;
  unique_fd ledger_;
};

}  // namespace stint::detail
