#pragma once

#include <concepts>
#include <cstddef>
#include <span>

#include <stint/device/buffer.hpp>
#include <stint/device/cpu.hpp>

/// Elements on a device that the host fills and reads, in a stream's order, through a copy in
/// pinned memory. On the CPU there is no copy.
template <stint::device Device, stint::element T>
class mirrored {
  using stream = typename Device::stream;
  static constexpr bool is_shared = std::same_as<Device, stint::cpu>;

 public:
  mirrored(const Device& where, std::size_t count)
      : device_{where},
        data_{where, count},
        mirror_{where.allocate_host(is_shared ? 0 : count * sizeof(T)), count},
        uploaded_{where} {}

  T* data() const { return data_.data(); }
  std::size_t size() const { return data_.size(); }
  stint::view view() const { return data_; }

  /// Waits for the stream.
  std::span<T> read(stream& on) {
    if (!is_shared) device_.copy(mirror_.data(), data(), view().bytes(), on);
    on.synchronize();
    return on_host();
  }

  /// `fill` sets the elements that matter. On a GPU this does not wait for the stream.
  void write(stream& on, const std::invocable<std::span<T>> auto& fill) {
    is_shared ? on.synchronize() : uploaded_.synchronize();
    fill(on_host());
    if (is_shared) return;
    device_.copy(data(), mirror_.data(), view().bytes(), on);
    uploaded_.record(on);
  }

  void edit(stream& on, const std::invocable<std::span<T>> auto& change) {
    read(on);
    write(on, change);
  }

 private:
  std::span<T> on_host() const { return is_shared ? data_ : mirror_; }

  Device device_;
  stint::buffer<T> data_;
  stint::buffer<T> mirror_;
  typename Device::event uploaded_;
};
