#pragma once

#include <fcntl.h>
#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/safetensors.hpp>
#include <stint/core/detail/numa.hpp>
#include <stint/device/detail/copier.hpp>

namespace stint::detail {

/// The host memory into which a save or a snapshot copies the device's state. It holds a rank's
/// shard files exactly as they are stored. It fills chunk by chunk, and any thread can wait for a
/// part.
class staging_area {
 public:
  /// Where the memory lies in a file, if it is to outlive this process.
  struct file_range {
    int fd;
    off_t offset;
  };

  explicit staging_area(std::shared_ptr<copier> device, std::optional<file_range> backing = {})
      : device_{std::move(device)}, backing_{backing} {}

  static std::size_t footprint(const auto& file) {
    return round_up(file.bytes, tensor_file::alignment);
  }

  const std::byte* data() const { return memory_.get(); }

  /// Makes room for the files. A rank's share grows when other ranks are lost. Pinning takes
  /// seconds and unpinning waits for the whole device, so the area extends in place, into reserved
  /// addresses. They suffice unless the rank comes to hold four times the `held` bytes of the first
  /// call.
  void reserve(const std::vector<tensor_file>& files, std::size_t held) {
    std::size_t bytes = 0;
    for (const auto& file : files) bytes += footprint(file);
    bytes = round_up(bytes, chunk_);
    if (bytes > reserved_) {
      pins_.clear();
      capacity_ = reserved_ = 0;
      memory_ = backing_ ? map_file(backing_->fd, backing_->offset, bytes + 4 * held, PROT_NONE)
                         : map_huge_pages(bytes + 4 * held, PROT_NONE);
      reserved_ = bytes + 4 * held;
    }
    if (bytes <= capacity_) return;
    const std::span more{memory_.get() + capacity_, bytes - capacity_};
    if (const auto node = device_->host_node()) bind_to_cpu_nodes(more, node);
    // Touching a page that a full tmpfs cannot give would raise SIGBUS.
    if ((backing_ &&
         ::fallocate(backing_->fd, 0, backing_->offset, static_cast<off_t>(bytes)) != 0) ||
        ::mprotect(more.data(), more.size(), PROT_READ | PROT_WRITE) != 0) {
      throw error{"no memory for a snapshot of " + std::to_string(bytes) +
                  " bytes: " + errno_text()};
    }
    while (marks_.size() < bytes / chunk_) marks_.push_back(device_->make_mark());
    pins_.push_back(device_->pin(more));
    capacity_ = bytes;
  }

  /// Takes the headers and small values now, and leaves the tensors to `queue_copies`.
  void begin(const std::vector<tensor_file>& files) {
    copies_.clear();
    used_ = 0;
    for (const auto& file : files) {
      file.place_in(memory_.get() + used_, [&](const block& each, std::byte* place) {
        if (each.on_host) {
          std::memcpy(place, each.data, each.bytes());
        } else {
          copies_.push_back({each.data, std::size_t(place - memory_.get()), each.bytes()});
        }
      });
      used_ += footprint(file);
    }
    const std::scoped_lock lock{mutex_};
    queued_ = false;
    failure_ = nullptr;
  }

  /// Queues the tensors' copies. That takes milliseconds, so it is not for the training thread.
  void queue_copies() noexcept {
    const auto problem = exception_from([this] {
      std::size_t marked = 0;
      for (auto [from, offset, left] : copies_) {
        while (left > 0) {
          while (marked < offset / chunk_) marks_[marked++]->place();
          const auto count = std::min(left, chunk_ - offset % chunk_);
          device_->enqueue(memory_.get() + offset, from, count);
          from += count;
          offset += count;
          left -= count;
        }
      }
      while (marked * chunk_ < used_) marks_[marked++]->place();
    });
    const std::scoped_lock lock{mutex_};
    queued_ = true;
    failure_ = problem;
    changed_.notify_all();
  }

  /// Blocks until all that lies before `end` has arrived, or throws the device's failure.
  void await(const std::byte* end) {
    {
      std::unique_lock lock{mutex_};
      changed_.wait(lock, [&] { return queued_; });
      if (failure_) {
        device_->synchronize();  // Some copies may have been queued.
        std::rethrow_exception(failure_);
      }
    }
    if (end > data()) marks_[static_cast<std::size_t>(end - data() - 1) / chunk_]->await();
  }

  void await_all() { await(data() + used_); }

 private:
  struct copy {
    const std::byte* from;
    std::size_t offset;
    std::size_t bytes;
  };

  std::shared_ptr<copier> device_;
  std::optional<file_range> backing_;
  /// Large enough that an event for each costs nothing, small enough to start writing early. Memory
  /// is taken in these units, and a file's has no huge pages.
  std::size_t chunk_ = std::size_t{backing_ ? 4U : 32U} << 20U;
  std::vector<std::unique_ptr<copier::mark>> marks_;
  std::shared_ptr<std::byte> memory_;
  std::vector<registration> pins_;  ///< Of whole chunks, which no copy crosses.
  std::size_t reserved_ = 0;
  std::size_t capacity_ = 0;
  std::size_t used_ = 0;
  std::vector<copy> copies_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool queued_ = true;
  std::exception_ptr failure_;
};

}  // namespace stint::detail
