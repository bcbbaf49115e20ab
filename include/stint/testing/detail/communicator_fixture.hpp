#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include <stint/comm/collectives.hpp>
#include <stint/device/buffer.hpp>
#include <stint/testing/detail/assertions.hpp>

namespace stint::detail {

/// What the suites behind `testing::check_collectives` share: buffers that are filled from a
/// formula and compared with one. They are touched only through the device, so any backend can be
/// checked.
template <communicator Communicator>
class communicator_fixture {
 public:
  explicit communicator_fixture(Communicator& comm) : comm_{&comm}, stream_{comm.device()} {}

 protected:
  std::size_t ranks() const { return static_cast<std::size_t>(comm_->size()); }
  std::size_t me() const { return static_cast<std::size_t>(comm_->rank()); }

  template <class T, class Formula>
  buffer<T> filled(std::size_t count, Formula formula) {
    std::vector<T> values(count);
    for (std::size_t i = 0; i < count; ++i)
      values[i] = static_cast<T>(static_cast<float>(formula(i)));
    buffer<T> result{comm_->device(), count};
    comm_->device().copy(result.data(), values.data(), count * sizeof(T), stream_);
    stream_.synchronize();
    return result;
  }

  /// `tolerance` is relative.
  template <class T, class Formula>
  void expect(const std::string& what, const buffer<T>& data, Formula formula,
              float tolerance = 0) {
    std::vector<T> values(data.size());
    comm_->device().copy(values.data(), data.data(), data.size() * sizeof(T), stream_);
    comm_->wait();
    stream_.synchronize();
    std::size_t i = 0;
    const bool is_right = std::ranges::all_of(values, [&](T value) {
      const auto exact = static_cast<float>(formula(i++));
      return std::abs(static_cast<float>(value) - exact) <= tolerance * std::abs(exact);
    });
    require_that(is_right, what + " gives rank " + std::to_string(me()) + " the right " +
                               elements_text(data.size(), dtype_of<T>));
  }

  void expect_refusal(const std::string& what, auto action) {
    const bool is_refused = throws<config_error>(action);
    if (!is_refused) comm_->wait();  // The error will free the call's buffers.
    require_that(is_refused, what + " throws config_error at once");
  }

  static auto always(auto value) {
    return [=](std::size_t /*i*/) { return value; };
  }

  /// Elements that tell which rank they are from, and their place.
  static auto from(std::size_t rank) {
    return [rank](std::size_t i) { return (i * 5 + rank) % 251; };
  }

  Communicator* comm_;
  stream_of<Communicator> stream_;
};

}  // namespace stint::detail
