#pragma once

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stint/core/detail/numa.hpp>
#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/core/version.hpp>

namespace stint::detail {

/// Says what a slot of the pool holds: one rank's shard files without their headers, and then
/// their index.
struct slot_label {
  std::int64_t slot = 0;
  std::uint64_t run = 0;  ///< 0 unless the slot is complete.
  version at{};
  int rank = 0;
  int ranks = 0;
  std::uint64_t image_bytes = 0;
  std::uint64_t index_bytes = 0;
};

/// The snapshots of a host's processes, in one sparse file in memory that can outlive them. Each
/// process locks an *area* of slots to write in, and can read all. Any thread may call.
class shared_memory_pool {
 public:
  static constexpr std::int64_t slots_per_area = 256;

  /// With an empty `path` the memory is this process's alone, and dies with it.
  shared_memory_pool(std::string path, int local_rank, std::uint64_t run)
      : path_{std::move(path)}, run_{run | 1U}, file_{open()}, area_{local_rank} {
    require_fit();
    for (; lock(area_, F_OFD_SETLK).l_type == F_UNLCK; ++area_) {
      if (errno != EAGAIN && errno != EACCES) refuse(errno_text());
    }
  }

  static unique_fd make_memory() { return unique_fd{::memfd_create(memory_name, MFD_CLOEXEC)}; }

  /// A launcher lends its memory through its link in /proc.
  static bool is_lent(const std::string& path) { return path.starts_with("/proc/"); }

  /// The path, or none if it is lent and out of reach, as it can be from within a container.
  static std::string reachable(const std::string& path) {
    std::array<char, 64> target{};
    const bool is_memory =
        ::readlink(path.c_str(), target.data(), target.size() - 1) > 0 &&
        std::string{target.data()}.starts_with(std::string{"/memfd:"} + memory_name);
    return is_lent(path) && !is_memory ? "" : path;
  }

  /// Equal for exactly those processes that share the memory.
  std::string identity() const {
    return first_line_of("/proc/sys/kernel/random/boot_id").substr(0, 13) + "/" +
           std::to_string(status().st_dev) + "/" + std::to_string(status().st_ino);
  }

  int fd() const { return file_.get(); }
  std::int64_t own_slot(std::int64_t index) const { return area_ * slots_per_area + index; }
  static off_t offset_of(std::int64_t slot) { return slot * slot_bytes + label_bytes; }

  bool is_own_or_orphaned(std::int64_t slot) const {
    return lock(slot / slots_per_area, F_OFD_GETLK).l_type == F_UNLCK;
  }

  /// Nothing unless it is complete, and of this run.
  std::optional<slot_label> label_of(std::int64_t slot) const {
    slot_label label;
    const auto got = ::pread(fd(), &label, sizeof label, slot * slot_bytes);
    if (got != sizeof label || label.run != run_ || label.slot != slot) return std::nullopt;
    return label;
  }

  std::vector<slot_label> inventory() const {
    std::vector<slot_label> labels;
    for (off_t at = 0; (at = ::lseek(fd(), at, SEEK_DATA)) >= 0;
         at = (at / slot_bytes + 1) * slot_bytes) {
      if (const auto label = label_of(at / slot_bytes)) labels.push_back(*label);
    }
    return labels;
  }

  /// Call before the first write.
  void invalidate(std::int64_t slot) const { write_label({slot}); }

  void complete(slot_label label) const {
    label.run = run_;
    write_label(label);
  }

  /// Keeps the pages that `write` will make out of the GPUs' memory, where that is a NUMA node.
  void keep_on_host(std::int64_t slot, std::size_t bytes) const {
    if (has_gpu_nodes_)
      bind_to_cpu_nodes({map_file(fd(), offset_of(slot), bytes, PROT_NONE).get(), bytes});
  }

  void write(std::int64_t slot, std::uint64_t offset, std::span<const std::byte> bytes) const {
    write_at(offset_of(slot) + static_cast<off_t>(offset), bytes);
  }

  /// What is not there is left as it was, for a checksum to find.
  void read(std::int64_t slot, std::uint64_t offset, std::span<std::byte> into) const {
    while (!into.empty()) {
      const auto got =
          ::pread(fd(), into.data(), into.size(), offset_of(slot) + static_cast<off_t>(offset));
      if (got <= 0) return;
      into = into.subspan(static_cast<std::size_t>(got));
      offset += static_cast<std::uint64_t>(got);
    }
  }

  /// The memory goes back once the last process has ended.
  void discard() const { ::unlink(path_.c_str()); }

 private:
  static constexpr off_t slot_bytes = off_t{1} << 40U;
  static constexpr off_t label_bytes = off_t{2} << 20U;  ///< Keeps images on any page's boundary.

  static constexpr off_t mark_offset = 1024;  ///< Behind the first label.
  static constexpr const char* memory_name = "stint-snapshots";

  static bool is_in_memory(const std::string& path) {
    struct statfs system{};
    return ::statfs(path.c_str(), &system) != 0 || system.f_type == TMPFS_MAGIC;
  }

  unique_fd open() const {
    if (path_.empty()) return make_memory();
    if (is_lent(path_)) return unique_fd{::open(path_.c_str(), O_RDWR | O_CLOEXEC)};
    if (!is_in_memory(path_.substr(0, path_.rfind('/') + 1) + ".")) {
      refuse("it is not on a tmpfs, such as /dev/shm");
    }
    return unique_fd{::open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600)};
  }

  [[noreturn]] void refuse(const std::string& why) const {
    throw config_error{"cannot keep snapshots in " + (path_.empty() ? "memory" : path_) + ": " +
                       why};
  }

  void require_fit() const {
    if (!file_) refuse(errno_text());
    if (path_.empty() || is_lent(path_)) return;
    if (!S_ISREG(status().st_mode)) refuse("it is not a file");
    if (status().st_uid != ::geteuid()) refuse("it belongs to another user");
    const std::string mark = memory_name;
    if (status().st_size == 0) write_at(mark_offset, std::as_bytes(std::span{mark}));
    std::string found(mark.size(), ' ');
    if (::pread(fd(), found.data(), found.size(), mark_offset) < 0 || found != mark) {
      refuse("it holds something else");
    }
    ::fchmod(fd(), 0600);
  }

  struct stat status() const {
    struct stat found{};
    ::fstat(fd(), &found);
    return found;
  }

  /// A lock that could not be set comes back as F_UNLCK.
  struct flock lock(std::int64_t area, int command) const {
    struct flock range{};
    range.l_type = F_WRLCK;
    range.l_start = area;
    range.l_len = 1;
    if (::fcntl(fd(), command, &range) != 0) range.l_type = F_UNLCK;
    return range;
  }

  void write_label(const slot_label& label) const {
    write_at(label.slot * slot_bytes, std::as_bytes(std::span{&label, 1}));
  }

  void write_at(off_t offset, std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const auto written = ::pwrite(fd(), bytes.data(), bytes.size(), offset);
      if (written < 0) throw error{"no memory for a snapshot: " + errno_text()};
      bytes = bytes.subspan(static_cast<std::size_t>(written));
      offset += written;
    }
  }

  std::string path_;
  std::uint64_t run_;
  unique_fd file_;
  std::int64_t area_;
  bool has_gpu_nodes_ = !nodes_without_cpus().empty();
};

}  // namespace stint::detail
