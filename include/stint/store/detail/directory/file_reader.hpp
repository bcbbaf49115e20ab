#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <span>
#include <utility>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/store/detail/bytes.hpp>
#include <stint/store/detail/directory/files.hpp>

namespace stint::detail {

/// Reads one file of a `directory_store`. A large range that is not in the page cache is read with
/// O_DIRECT, which saves a copy and evicts nothing. All other reads go through the page cache.
class file_reader {
 public:
  explicit file_reader(std::filesystem::path path) : path_{std::move(path)}, file_{open()} {
    if (file_) return;
    // Opening the parent makes an NFS client drop its cached belief that the name is absent.
    const unique_fd parent{::open(path_.parent_path().c_str(), O_DIRECTORY | O_CLOEXEC)};
    file_ = open();
    if (!file_ && errno != ENOENT && errno != ENOTDIR) fail_on("open", path_);
  }

  bool exists() const { return static_cast<bool>(file_); }
  int fd() const { return file_.get(); }

  std::uint64_t size() const {
    struct stat status{};
    if (::fstat(file_.get(), &status) != 0) fail_on("inspect", path_);
    return static_cast<std::uint64_t>(status.st_size);
  }

  /// Returns the bytes read, which are fewer than `into` holds only at the end of the file.
  std::size_t read(std::uint64_t offset, std::span<std::byte> into) const {
    if (into.size() >= large) into = clipped(into, offset, size());
    if (into.size() < large) return read_buffered(offset, into);

    const auto head = to_next_sector(offset);
    const auto body =
        is_mostly_cached(offset, into.size()) ? 0 : read_direct(offset + head, into.subspan(head));
    if (body == 0) {
      advise_ahead(offset, into.size());
      return read_buffered(offset, into);
    }
    // Reading ahead of the two ends would fetch what the neighbouring reads fetch themselves.
    ::posix_fadvise(file_.get(), 0, 0, POSIX_FADV_RANDOM);
    return read_buffered(offset, into.first(head)) + body +
           read_buffered(offset + head + body, into.subspan(head + body));
  }

 private:
  static constexpr std::size_t large = std::size_t{2} << 20U;

  unique_fd open() const { return unique_fd{::open(path_.c_str(), O_RDONLY | O_CLOEXEC)}; }

  /// Whether the page cache holds most of the range. True also if the kernel will not say.
  bool is_mostly_cached(std::uint64_t offset, std::size_t bytes) const {
    const auto page = page_size();
    const auto length = bytes / page * page;
    // Under an emulator, the kernel's own pages can be smaller than the process is told.
    std::vector<unsigned char> pages(length / sector);
    auto* window = ::mmap(nullptr, length, PROT_READ, MAP_SHARED, file_.get(),
                          static_cast<off_t>(offset - offset % page));
    if (window == MAP_FAILED) return true;
    const bool is_known = ::mincore(window, length, pages.data()) == 0;
    ::munmap(window, length);
    pages.resize(length / page);
    const auto cached = std::ranges::count_if(pages, [](unsigned flags) { return flags & 1U; });
    return !is_known || 2 * cached > std::ssize(pages);
  }

  /// Reads as much of the start of `into` as O_DIRECT will give. The buffered path then reads the
  /// rest, and reports any real failure.
  std::size_t read_direct(std::uint64_t offset, std::span<std::byte> into) const {
    const auto aligned = into.subspan(to_next_sector(into.data()));
    if (::fcntl(file_.get(), F_SETFL, O_DIRECT) != 0) return 0;
    const auto got = ::pread(file_.get(), aligned.data(), aligned.size() / sector * sector,
                             static_cast<off_t>(offset));
    ::fcntl(file_.get(), F_SETFL, 0);
    const auto count = got > 0 ? static_cast<std::size_t>(got) : 0;
    if (aligned.data() != into.data()) std::memmove(into.data(), aligned.data(), count);
    return count;
  }

  /// A large read is mostly one of a sequence, which the kernel cannot see when each opens the file
  /// anew. This keeps the disk busy while the caller checks or decrypts what it got.
  void advise_ahead(std::uint64_t offset, std::size_t bytes) const {
    // The kernel limits how much one call starts.
    for (std::size_t at = 0; at < bytes + 4 * large; at += large) {
      ::posix_fadvise(file_.get(), static_cast<off_t>(offset + at), large, POSIX_FADV_WILLNEED);
    }
  }

  std::size_t read_buffered(std::uint64_t offset, std::span<std::byte> into) const {
    std::size_t done = 0;
    while (done < into.size()) {
      const auto got =
          ::pread(file_.get(), &into[done], into.size() - done, static_cast<off_t>(offset + done));
      if (got == 0) break;
      if (got < 0 && errno != EINTR) fail_on("read", path_);
      if (got > 0) done += static_cast<std::size_t>(got);
    }
    return done;
  }

  std::filesystem::path path_;
  unique_fd file_;
};

}  // namespace stint::detail
