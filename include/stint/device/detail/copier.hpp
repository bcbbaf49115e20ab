#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include <stint/core/registration.hpp>
#include <stint/device/cpu.hpp>
#include <stint/device/detail/digest_terms.hpp>
#include <stint/device/device.hpp>

namespace stint::detail {

/// Moves state between a device and the host on a side stream. It erases the device type, so
/// that saving and restoring are compiled once.
class copier {
 public:
  /// An event on the side stream. It must not outlive its copier.
  struct mark {
    virtual ~mark() = default;
    /// Records the event after the copies that have been queued.
    virtual void place() = 0;
    virtual void await() = 0;
  };

  /// Bytes of the device's that go to an offset in a buffer.
  struct gathered {
    const std::byte* from;
    std::size_t offset;
    std::size_t bytes;
  };

  copier() = default;
  copier(const copier&) = delete;
  copier& operator=(const copier&) = delete;
  virtual ~copier() = default;

  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) = 0;
  virtual std::shared_ptr<std::byte> allocate_host(std::size_t bytes) = 0;
  /// The NUMA node that pages should come from, if they are to be pinned.
  virtual std::optional<int> host_node() = 0;
  virtual registration pin(std::span<std::byte> pages) = 0;
  virtual void enqueue(void* to, const void* from, std::size_t bytes) = 0;
  /// Queues many copies at once. The list must stay until they are done.
  virtual void enqueue_gather(std::byte* buffer, std::span<const gathered> parts) = 0;
  virtual std::unique_ptr<mark> make_mark() = 0;
  virtual void synchronize() = 0;
  virtual bool holds(const void* address) = 0;
  /// Whether any thread can write the device's memory.
  virtual bool is_host() const = 0;
  /// Whether the state is in host memory, and no update of it is still queued.
  virtual bool is_readable_now() const = 0;
  /// A digest of each of these blocks in the device's memory, after the queued copies. Nothing if
  /// the device has no digest kernel. One thread at a time.
  virtual std::optional<std::vector<std::uint64_t>> digests(std::span<const block> blocks) = 0;
  /// Names what this thread does, for the device's profiler.
  virtual registration trace(const char* name) = 0;

  /// How many of `wanted` excerpts a step can afford. A queued copy costs a call of the driver.
  std::size_t affordable_excerpts(std::size_t wanted) const {
    return is_readable_now() ? wanted : std::min<std::size_t>(wanted, 8);
  }

  /// Copies a few bytes of the state to the host, at once or else after the queued update. False if
  /// it has not, since CUDA would block for a copy within the host's memory.
  bool take_excerpt(std::byte* to, const std::byte* from, std::size_t bytes) {
    const bool is_direct = is_readable_now();
    if (!is_direct && !holds(from)) return false;
    is_direct ? void(std::memcpy(to, from, bytes)) : enqueue(to, from, bytes);
    return true;
  }

  /// A bounce buffer in host memory for the restore or digest that is under way. It is kept, since
  /// pinning is slow and unpinning waits for the whole device.
  std::byte* bounce_buffer(std::size_t bytes) {
    if (bytes > bounce_bytes_) {
      bounce_buffer_ = allocate_host(bytes);
      bounce_bytes_ = bytes;
    }
    return bounce_buffer_.get();
  }

  /// Lets threads take turns at digests, and at the bounce buffer that those may need.
  std::mutex& digest_mutex() { return digest_mutex_; }

 private:
  std::mutex digest_mutex_;
  std::shared_ptr<std::byte> bounce_buffer_;
  std::size_t bounce_bytes_ = 0;
};

/// The `copier` for a `Device`.
template <device Device>
class device_copier final : public copier {
 public:
  explicit device_copier(const Device& where) : device_{where}, written_{where}, side_{where} {
    if constexpr (requires { where.digests(); }) {
      if (where.digests() == nullptr) return;
      sums_ = where.allocate(most_sums * sizeof(std::uint64_t));
      sums_on_host_ = where.allocate_host(most_sums * sizeof(std::uint64_t));
    }
  }

  typename Device::stream& side_stream() { return side_; }

  /// Orders later copies after the work that is now on `stream`.
  void follow(typename Device::stream& stream) {
    written_.record(stream);
    side_.wait(written_);
  }

  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    return device_.allocate(bytes);
  }

  std::shared_ptr<std::byte> allocate_host(std::size_t bytes) override {
    return device_.allocate_host(bytes);
  }

  std::optional<int> host_node() override {
    if constexpr (requires { device_.host_node(); }) return device_.host_node();
    return std::nullopt;
  }

  registration pin(std::span<std::byte> pages) override { return device_.pin(pages); }

  void enqueue(void* to, const void* from, std::size_t bytes) override {
    device_.copy(to, from, bytes, side_);
  }

  void enqueue_gather(std::byte* buffer, std::span<const gathered> parts) override {
    if constexpr (std::same_as<Device, cpu>) {
      side_.enqueue([buffer, parts] {
        for (const auto& each : parts) std::memcpy(buffer + each.offset, each.from, each.bytes);
      });
    } else {
      for (const auto& each : parts) enqueue(buffer + each.offset, each.from, each.bytes);
    }
  }

  std::unique_ptr<mark> make_mark() override { return std::make_unique<event_mark>(*this); }

  void synchronize() override { side_.synchronize(); }

  bool holds([[maybe_unused]] const void* address) override {
    if constexpr (requires { device_.holds(address); }) return device_.holds(address);
    return true;
  }

  bool is_host() const override { return std::same_as<Device, cpu>; }

  bool is_readable_now() const override {
    if constexpr (std::same_as<Device, cpu>) return written_.passed();
    return false;
  }

  std::optional<std::vector<std::uint64_t>> digests(
      [[maybe_unused]] std::span<const block> blocks) override {
    if constexpr (requires { device_.digests(); }) {
      if (!sums_) return std::nullopt;
      std::vector<std::uint64_t> all;
      while (all.size() < blocks.size()) {
        const std::span sums{reinterpret_cast<std::uint64_t*>(sums_on_host_.get()),
                             std::min(most_sums, blocks.size() - all.size())};
        std::ranges::fill(sums, 0);
        enqueue(sums_.get(), sums.data(), sums.size_bytes());
        auto* sum = reinterpret_cast<std::uint64_t*>(sums_.get());
        for (const auto& each : blocks.subspan(all.size(), sums.size())) {
          const dims flat{volume(each.region.extents)};
          device_.digests()({{each.name, each.type, flat, whole_box(flat)}, each.data}, sum++,
                            side_);
        }
        enqueue(sums.data(), sums_.get(), sums.size_bytes());
        synchronize();
        all.insert(all.end(), sums.begin(), sums.end());
      }
      return all;
    }
    return std::nullopt;
  }

  registration trace([[maybe_unused]] const char* name) override {
    if constexpr (requires { device_.trace(name); }) return device_.trace(name);
    return {};
  }

 private:
  static constexpr std::size_t most_sums = 4096;

  struct event_mark final : mark {
    explicit event_mark(device_copier& owner) : side{&owner.side_}, point{owner.device_} {}
    void place() override { point.record(*side); }
    void await() override { point.synchronize(); }

    typename Device::stream* side;
    typename Device::event point;
  };

  Device device_;
  typename Device::event written_;
  typename Device::stream side_;
  std::shared_ptr<std::byte> sums_;
  std::shared_ptr<std::byte> sums_on_host_;
};

}  // namespace stint::detail
