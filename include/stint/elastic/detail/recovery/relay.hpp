#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include <stint/comm/communicator.hpp>

namespace stint::detail {

/// Bytes of the state that go from one rank's device to another's.
struct device_message {
  int peer = 0;
  bool is_sent = false;  ///< Otherwise this rank receives it.
  std::span<std::byte> bytes{};
};

/// Moves state through a communicator. Both are empty if the state is in host memory.
struct direct_fetch {
  /// Collective. Queues this rank's sends and receives, in their order.
  std::function<void(const std::vector<device_message>&)> queue{};
  std::function<void()> wait{};
};

template <communicator Communicator>
direct_fetch relay(Communicator& world, stream_of<Communicator>& stream) {
  const auto queue = [&](const std::vector<device_message>& messages) {
    for (const auto& [peer, is_sent, payload] : messages)
      is_sent ? world.send(payload, peer, stream) : world.receive(payload, peer, stream);
  };
  return {queue, [&] { world.wait(); }};
}

}  // namespace stint::detail
