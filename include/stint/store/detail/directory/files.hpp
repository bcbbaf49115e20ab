#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/core/detail/thread_pool.hpp>
#include <stint/store/detail/bytes.hpp>
#include <stint/store/store.hpp>

// Writes and reads the files of a `directory_store`.
namespace stint::detail {

[[noreturn]] inline void fail_on(const char* action, const std::filesystem::path& path,
                                 int code = errno) {
  throw storage_error{std::string{"cannot "} + action + " " + path.string() + ": " +
                      errno_text(code)};
}

/// Opens a directory, making it and its parents durably if they are missing.
inline unique_fd open_or_make_directory(const std::filesystem::path& path) {
  const auto open = [&] { return unique_fd{::open(path.c_str(), O_DIRECTORY | O_CLOEXEC)}; };
  if (auto existing = open()) return existing;
  if (errno != ENOENT) fail_on("open", path);
  const auto parent = open_or_make_directory(path.parent_path());
  if (::mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) fail_on("make", path);
  ::fsync(parent.get());
  auto made = open();
  if (!made) fail_on("open", path);
  return made;
}

inline void write_all(int fd, std::span<const std::byte> bytes, const std::filesystem::path& path) {
  while (!bytes.empty()) {
    const auto written = ::write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_on("write", path);
    if (written > 0) bytes = bytes.subspan(static_cast<std::size_t>(written));
  }
}

/// NFS and FUSE keep a removed file under such a name for as long as a process has it open.
inline bool is_lingering(const std::string& name) {
  return name.starts_with(".nfs") || name.starts_with(".fuse_hidden");
}

/// Removes a file, or a folder with all that is in it. False if a folder has to stay, for the sake
/// of a file that lingers.
inline bool remove_files(const std::filesystem::path& path) {
  if (is_lingering(path.filename())) return false;
  bool is_gone = true;
  if (std::error_code absent; is_directory(symlink_status(path, absent))) {
    for (const auto& name : names_in(path)) is_gone = remove_files(path / name) && is_gone;
    if (!is_gone || std::ranges::any_of(names_in(path), is_lingering)) return false;
  }
  if (::remove(path.c_str()) != 0 && errno != ENOENT) fail_on("remove", path);
  return true;
}

/// O_DIRECT needs whole pages on Lustre, and Grace's have 64 KiB.
inline std::size_t to_next_page(std::uint64_t offset) {
  return round_up(offset, page_size()) - offset;
}

inline std::size_t to_next_page(const std::byte* address) {
  return to_next_page(reinterpret_cast<std::uintptr_t>(address));
}

/// Makes a `directory_store`'s writes atomic: a hidden file that gets its name once it is complete.
class draft_file {
 public:
  explicit draft_file(std::filesystem::path path, readers who = readers::anyone)
      : path_{std::move(path)},
        directory_{open_or_make_directory(path_.parent_path())},
        file_{::openat(directory_.get(), name_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                       who == readers::owner ? 0600 : 0666)} {
    if (!file_) fail_on("create", path_);
  }

  ~draft_file() {
    file_ = unique_fd{};  // Or else it would linger.
    ::unlinkat(directory_.get(), name_.c_str(), 0);
  }

  draft_file& write(std::span<const std::byte> bytes, const arrival& await = {}) {
    direct_ = bytes.size() >= chunk && to_next_page(bytes.data()) == 0;
    for (std::size_t done = 0; done < bytes.size(); done += chunk) {
      const auto part = bytes.subspan(done, std::min(chunk, bytes.size() - done));
      if (await) await(done + part.size());
      write_chunk(part, done + chunk < bytes.size());
    }
    return *this;
  }

  /// The caller's thread produces a few chunks ahead of a writer thread, so the disk never waits.
  draft_file& write(std::uint64_t size, const piece_maker& produce) {
    if (size <= chunk) {
      const auto pages = map_pages(size);
      produce(0, {pages.get(), size});
      return write({pages.get(), size});
    }
    direct_ = true;
    const auto ring = map_huge_pages(ring_chunks * chunk);
    const auto count = (size + chunk - 1) / chunk;
    const auto part = [&](std::size_t index) {
      return std::span{ring.get() + index % ring_chunks * chunk,
                       std::min(chunk, size - index * chunk)};
    };
    thread_pool writer{"stint-write", 1,
                       [&](std::size_t index) { write_chunk(part(index), index + 1 < count); }};
    std::size_t written = 0;
    for (std::size_t index = 0; index < count; ++index) {
      if (index - written == ring_chunks) writer.await(written++);
      produce(index * chunk, part(index));
      writer.release();
    }
    while (written < count) writer.await(written++);
    return *this;
  }

  /// Syncs the file and gives it its name. False if the name is taken.
  bool publish_durably() {
    sync();
    if (!link()) return false;
    if (::fsync(directory_.get()) != 0 && errno != EINVAL) fail_on("sync", path_.parent_path());
    return true;
  }

  /// Links the file and removes the link again, to test that the file system can publish one.
  void try_linking() const {
    if (link()) ::unlinkat(directory_.get(), path_.filename().c_str(), 0);
  }

  void publish_over_existing() {
    file_ = unique_fd{};
    const int folder = directory_.get();
    if (::renameat(folder, name_.c_str(), folder, path_.filename().c_str()) != 0) {
      fail_on("replace", path_);
    }
  }

 private:
  static constexpr std::size_t chunk = std::size_t{8} << 20U;
  static constexpr std::size_t ring_chunks = 4;

  /// False if the name is taken.
  bool link() const {
    const int folder = directory_.get();
    if (::linkat(folder, name_.c_str(), folder, path_.filename().c_str(), 0) == 0) return true;
    const int cause = errno;
    // NFS can resend a link that succeeded, and then reports the second attempt.
    struct stat status{};
    if (::fstat(file_.get(), &status) == 0 && status.st_nlink == 2) return true;
    if (cause == EEXIST) return false;
    if (cause != EPERM && cause != ENOSYS && cause != EOPNOTSUPP) fail_on("create", path_, cause);
    if (::renameat2(folder, name_.c_str(), folder, path_.filename().c_str(), RENAME_NOREPLACE) == 0)
      return true;
    if (errno == EEXIST) return false;
    throw storage_error{
        "cannot make a hard link in " + path_.parent_path().string() + ": " + errno_text(cause) +
        ", nor rename a file without replacing another; use a file system that can, or a bucket's "
        "s3:// URL in place of its mount"};
  }

  void sync() {
    if (::fdatasync(file_.get()) != 0) fail_on("sync", path_);
  }

  /// Flushes chunk by chunk: one large fsync would stall every other write on the file system.
  void write_chunk(std::span<const std::byte> part, bool more_follow) {
    if (direct_) part = part.subspan(write_direct(part));
    direct_ = part.empty();
    write_all(file_.get(), part, path_);
    if (!direct_ && more_follow) sync();
  }

  /// Writes what the file system will take with O_DIRECT, which costs no copy and evicts nothing.
  /// The buffered path takes the rest, and reports a real failure.
  std::size_t write_direct(std::span<const std::byte> bytes) {
    if (::fcntl(file_.get(), F_SETFL, O_DIRECT) != 0) return 0;
    const auto written =
        ::write(file_.get(), bytes.data(), bytes.size() / page_size() * page_size());
    ::fcntl(file_.get(), F_SETFL, 0);
    return written > 0 ? static_cast<std::size_t>(written) : 0;
  }

  std::filesystem::path path_;
  std::string name_ = ".draft-" + random_token();
  unique_fd directory_;
  unique_fd file_;
  bool direct_ = false;
};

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

    const auto head = to_next_page(offset);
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
    const auto aligned = into.subspan(to_next_page(into.data()));
    if (::fcntl(file_.get(), F_SETFL, O_DIRECT) != 0) return 0;
    const auto got =
        ::pread(file_.get(), aligned.data(), aligned.size() / page_size() * page_size(),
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
