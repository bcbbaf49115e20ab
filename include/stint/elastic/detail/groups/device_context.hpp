#pragma once

#include <memory>
#include <optional>

#include <stint/comm/communicator.hpp>
#include <stint/device/detail/copier.hpp>
#include <stint/elastic/detail/groups/wait_timer.hpp>

namespace stint::detail {

/// The device, and what is made for it once and used by each of a job's generations.
template <communicator Communicator>
struct device_context {
  using device_type = typename Communicator::device_type;

  device_type device;
  std::shared_ptr<device_copier<device_type>> copier =
      std::make_shared<device_copier<device_type>>(device);
  std::shared_ptr<wait_timer<device_type>> waits =
      std::make_shared<wait_timer<device_type>>(device);
  /// The last world, if the next may be derived from it.
  std::optional<Communicator> predecessor{};
  bool has_connected = false;

  /// Does the part of making a communicator that needs no peer, if the backend has one.
  void warm_up() const try {
    if constexpr (requires { Communicator::warm_up(device); }) Communicator::warm_up(device);
  } catch (const regroup&) {  // NOLINT(bugprone-empty-catch): a generation would meet it too.
  }
};

}  // namespace stint::detail
