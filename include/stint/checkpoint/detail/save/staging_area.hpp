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

#include <stint/checkpoint/detail/save/copy_check.hpp>
#include <stint/checkpoint/detail/save/shard_plan.hpp>
#include <stint/core/detail/numa.hpp>
#include <stint/device/detail/copier.hpp>

namespace stint::detail {

/// The host memory into which a save or a snapshot copies the device's state. It holds the
/// image of a `shard_plan`. It fills chunk by chunk, and any thread can wait for a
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

  const std::byte* data() const { return memory_.get(); }

  /// Makes room for an image. A rank's share grows when other ranks are lost. Pinning takes
  /// seconds and unpinning waits for the whole device, so the area extends in place, into reserved
  /// addresses. They suffice unless the rank comes to hold four times the `held` bytes of the first
  /// call.
  void reserve(std::size_t bytes, std::size_t held) {
    check_.reserve();
    bytes = round_up(bytes, device_->is_host() ? page_size() : chunk_);
    if (bytes > reserved_) {
      pins_.clear();
      capacity_ = reserved_ = 0;
      memory_ = reserve_addresses(bytes + 4 * held);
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
    while (marks_.size() * chunk_ < bytes) marks_.push_back(device_->make_mark());
    pins_.push_back(device_->pin(more));
    capacity_ = bytes;
  }

  /// Takes the small values now, and leaves the rest to `queue_copies`.
  void begin(std::shared_ptr<const shard_plan> plan) {
    plan_ = std::move(plan);
    check_.begin(*plan_);
    for (const auto& each : plan_->small_copies)
      std::memcpy(memory_.get() + each.offset, each.from, each.bytes);
    const std::scoped_lock lock{mutex_};
    queued_ = false;
    failure_ = nullptr;
  }

  /// Queues the tensors' copies. That takes milliseconds, so it is not for the training thread.
  void queue_copies() noexcept {
    const auto problem = exception_from([this] {
      std::span left{plan_->tensor_copies};
      for (std::size_t chunk = 0; chunk * chunk_ < plan_->bytes; ++chunk) {
        const auto is_within = [&](const auto& each) { return each.offset / chunk_ == chunk; };
        const std::span within{left.begin(), std::ranges::partition_point(left, is_within)};
        device_->enqueue_gather(memory_.get(), within);
        marks_[chunk]->place();
        left = left.subspan(within.size());
      }
      auto* start = reinterpret_cast<char*>(memory_.get());
      for (std::size_t i = 0; i < plan_->files.size(); ++i) {
        plan_->headers[i].copy(start, plan_->headers[i].size());
        start += plan_->files[i].footprint();
      }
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

  void await_all() { await(data() + plan_->bytes); }

  /// Also throws `state_error` if the state has not stood still meanwhile.
  void verify() {
    await_all();
    check_.verify(*plan_, data());
  }

 private:
  std::shared_ptr<std::byte> reserve_addresses(std::size_t bytes) const {
    if (!backing_) return map_huge_pages(bytes, PROT_NONE);
    // An emulator of larger pages, such as qemu, cuts a mapping off where its file ends.
    ::fallocate(backing_->fd, 0, backing_->offset + off_t(round_up(bytes, page_size())), 1);
    return map_file(backing_->fd, backing_->offset, bytes, PROT_NONE);
  }

  std::shared_ptr<copier> device_;
  std::optional<file_range> backing_;
  /// Large enough that an event for each costs nothing, small enough to start writing early.
  /// Memory is pinned in these units, and a file's has no huge pages.
  std::size_t chunk_ = std::size_t{backing_ ? 4U : 32U} << 20U;
  std::vector<std::unique_ptr<copier::mark>> marks_;
  std::shared_ptr<std::byte> memory_;
  std::vector<registration> pins_;  ///< Of whole chunks, which no copy crosses.
  std::size_t reserved_ = 0;
  std::size_t capacity_ = 0;
  std::shared_ptr<const shard_plan> plan_;
  copy_check check_{*device_};

  std::mutex mutex_;
  std::condition_variable changed_;
  bool queued_ = true;
  std::exception_ptr failure_;
};

}  // namespace stint::detail
