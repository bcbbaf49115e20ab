#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <system_error>
#include <utility>

#include <stint/core/error.hpp>

// Owners of file descriptors and mapped memory, and other thin wrappers of POSIX.
namespace stint::detail {

inline std::string errno_text(int code = errno) { return std::generic_category().message(code); }

inline bool would_block() { return errno == EAGAIN || errno == EINTR; }

class unique_fd {
 public:
  unique_fd() = default;
  explicit unique_fd(int fd) : fd_{fd} {}
  unique_fd(unique_fd&& other) noexcept : fd_{other.release()} {}
  unique_fd& operator=(unique_fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~unique_fd() {
    if (fd_ >= 0) ::close(fd_);
  }

  explicit operator bool() const { return fd_ >= 0; }
  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

/// Opens any closed standard stream, or the next file to be opened would get what is printed.
inline void occupy_standard_descriptors() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
}

inline std::size_t page_size() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

constexpr std::size_t round_up(std::size_t size, std::size_t unit) {
  return (size + unit - 1) / unit * unit;
}

/// Takes ownership of what `mmap` returned, or throws if that is a failure.
inline std::shared_ptr<std::byte> own_pages(void* start, std::size_t bytes) {
  if (start == nullptr) return nullptr;
  if (start == MAP_FAILED) {
    throw error{"cannot map " + std::to_string(bytes) + " bytes: " + errno_text()};
  }
  return {static_cast<std::byte*>(start), [bytes](std::byte* pages) { ::munmap(pages, bytes); }};
}

/// Private, zeroed pages that nothing has touched yet.
inline std::shared_ptr<std::byte> map_pages(std::size_t bytes,
                                            int access = PROT_READ | PROT_WRITE) {
  if (bytes == 0) return nullptr;
  return own_pages(::mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), bytes);
}

inline std::shared_ptr<std::byte> map_huge_pages(std::size_t bytes,
                                                 int access = PROT_READ | PROT_WRITE) {
  auto pages = map_pages(bytes, access);
  ::madvise(pages.get(), bytes, MADV_HUGEPAGE);
  return pages;
}

/// Maps part of a file, shared with whoever else maps it.
inline std::shared_ptr<std::byte> map_file(int fd, off_t offset, std::size_t bytes, int access) {
  return own_pages(bytes == 0 ? nullptr : ::mmap(nullptr, bytes, access, MAP_SHARED, fd, offset),
                   bytes);
}

/// Makes pages resident, and leaves their contents as they are.
inline void touch(std::span<std::byte> pages) {
  constexpr int populate_write = 23;  // MADV_POPULATE_WRITE, from Linux 5.14.
  if (::madvise(pages.data(), pages.size(), populate_write) == 0) return;
  const auto stride = page_size();
  for (std::size_t at = 0; at < pages.size(); at += stride) {
    auto& byte = static_cast<volatile std::byte&>(pages[at]);
    byte = std::byte{byte};
  }
}

/// Runs `action` when the scope ends.
template <class Action>
class scope_exit {
 public:
  explicit scope_exit(Action action) : action_{std::move(action)} {}
  scope_exit(const scope_exit&) = delete;
  scope_exit& operator=(const scope_exit&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only if memory runs out.
  ~scope_exit() { action_(); }

 private:
  Action action_;
};

}  // namespace stint::detail
