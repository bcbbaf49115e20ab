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

/// Collective: sends and receives this rank's messages, in their order.
using direct_fetch = std::function<void(const std::vector<device_message>&)>;

/// A `direct_fetch` over a communicator.
template <communicator Communicator>
void relay(Communicator& world, stream_of<Communicator>& stream,
           const std::vector<device_message>& messages) {
  for (const auto& [peer, is_sent, bytes] : messages) {
    is_sent ? world.send(bytes, peer, stream) : world.receive(bytes, peer, stream);
  }
  world.wait();
}

}  // namespace stint::detail
