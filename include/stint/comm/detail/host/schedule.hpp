#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stint/comm/detail/host/pipe.hpp>
#include <stint/comm/detail/host/reduce.hpp>
#include <stint/comm/detail/signature.hpp>

namespace stint::detail {

// One goes ahead of a call's data on each pipe, so that ranks which disagree get an error instead
// of each other's bytes.
static_assert(sizeof(signature) == pipe_alignment);

/// The transfers of a call, or of a part of one. Those with one peer and direction happen in
/// order; all else overlaps.
struct schedule {
  struct inflow {
    int peer;
    std::span<std::byte> into;
    /// If set, `into` gets this combined with what arrives.
    const std::byte* operand = nullptr;
    /// The inflow that produces the operand. This one keeps behind it, which fixes a sum's order.
    std::optional<std::size_t> source{};
  };

  struct outflow {
    int peer;
    std::span<const std::byte> bytes;
    /// The inflow that produces these bytes. Each is forwarded as soon as it is there.
    std::optional<std::size_t> source{};
  };

  signature sending;
  signature expecting;
  reduce_kernel kernel{};
  std::vector<inflow> inflows{};
  std::vector<outflow> outflows{};

  void forward_last_inflow(int peer) {
    outflows.push_back({peer, inflows.back().into, inflows.size() - 1});
  }
};

}  // namespace stint::detail
