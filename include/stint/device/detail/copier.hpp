#pragma once

#include <cstddef>
#include <memory>

#include <stint/device/device.hpp>

namespace stint::detail {

/// Moves state between a device and the host on a side stream. It erases the device type, so
/// that saving and restoring are compiled once.
class copier {
 public:
  copier() = default;
  copier(const copier&) = delete;
  copier& operator=(const copier&) = delete;
  virtual ~copier() = default;

  virtual std::shared_ptr<std::byte> allocate_host(std::size_t bytes) = 0;
  virtual void enqueue(void* to, const void* from, std::size_t bytes) = 0;
  virtual void synchronize() = 0;
};

template <device Device>
class device_copier final : public copier {
 public:
  explicit device_copier(const Device& where) : device_{where}, written_{where}, side_{where} {}

  /// Orders later copies after the work that is now on `stream`.
  void follow(typename Device::stream& stream) {
    written_.record(stream);
    side_.wait(written_);
  }

  std::shared_ptr<std::byte> allocate_host(std::size_t bytes) override {
    return device_.allocate_host(bytes);
  }

  void enqueue(void* to, const void* from, std::size_t bytes) override {
    device_.copy(to, from, bytes, side_);
  }

  void synchronize() override { side_.synchronize(); }

 private:
  Device device_;
  typename Device::event written_;
  typename Device::stream side_;
};

}  // namespace stint::detail
