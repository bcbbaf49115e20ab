#pragma once

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/core/version.hpp>

namespace stint::detail {

/// Says what a slot of a vault holds: one rank's shard files, and then their manifest.
struct slot_label {
  std::int64_t slot = 0;
  std::uint64_t run = 0;  ///< 0 unless the slot is complete.
  version at{};
  int rank = 0;
  int ranks = 0;
  std::uint64_t image_bytes = 0;
  std::uint64_t manifest_bytes = 0;
};

/// The snapshots of a host's processes, in one sparse file in memory that can outlive them. Each
/// process locks an *area* of slots to write in, and can read all. Any thread may call.
class vault {
 public:
  static constexpr std::int64_t slots_per_area = 256;

  /// With an empty `path` the memory is this process's alone, and dies with it.
  vault(std::string path, int local_rank, std::uint64_t run)
      : path_{std::move(path)},
        run_{run | 1U},
        file_{path_.empty()
                  ? ::memfd_create("stint-snapshots", MFD_CLOEXEC)
                  : ::open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600)},
        area_{local_rank} {
    // The launcher's memory is reached through a link in /proc.
    if (!file_ && path_.starts_with("/proc/"))
      file_ = unique_fd{::open(path_.c_str(), O_RDWR | O_CLOEXEC)};
    require_fit();
    for (; lock(area_, F_OFD_SETLK).l_type == F_UNLCK; ++area_) {
      if (errno != EAGAIN && errno != EACCES) refuse(errno_text());
    }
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

  [[noreturn]] void refuse(const std::string& why) const {
    throw config_error{"cannot keep snapshots in " + (path_.empty() ? "memory" : path_) + ": " +
                       why};
  }

  void require_fit() const {
    if (!file_) refuse(errno_text());
    struct statfs system{};
    if (::fstatfs(fd(), &system) != 0 || system.f_type != TMPFS_MAGIC ||
        !S_ISREG(status().st_mode)) {
      refuse("it is not a file on a tmpfs, such as /dev/shm");
    }
    if (status().st_uid != ::geteuid()) refuse("it belongs to another user");
    // Nothing but a label, or nothing at all, lies at the start of a vault.
    std::int64_t first = 0;
    if (::pread(fd(), &first, sizeof first, 0) > 0 && first != 0) refuse("it holds something else");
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
};

}  // namespace stint::detail
