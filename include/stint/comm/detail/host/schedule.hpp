#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include <stint/comm/detail/host/pipe.hpp>
#include <stint/comm/detail/host/reduce.hpp>
#include <stint/comm/detail/signature.hpp>

namespace stint::detail {

// A signature precedes a schedule's data on each pipe, or each transfer of a pairwise call, so that
// ranks which disagree get an error instead of each other's bytes. An empty transfer has one too.
static_assert(sizeof(signature) == pipe_alignment);

/// The sends and receives of one rank for a call, or for a part of a call. `host_algorithms` makes
/// schedules and `progress_engine` runs them. Transfers with the same peer and direction happen in
/// order, and all others overlap.
struct schedule {
  struct receive_op {
    int peer;
    std::span<std::byte> into;
    /// If set, `into` gets this combined with what arrives.
    const std::byte* operand = nullptr;
    /// The receive that produces the operand. Never overtaking it fixes the order of a sum.
    std::optional<std::size_t> source{};
    dtype type = dtype::u8;  ///< In a pairwise call.
    bool is_forwarded = false;
  };

  struct send_op {
    int peer;
    std::span<const std::byte> bytes;
    /// The receive that produces these bytes. Each is forwarded as soon as it is there.
    std::optional<std::size_t> source{};
    dtype type = dtype::u8;  ///< In a pairwise call.
    /// In a reduction: these bytes are a result, which the peer only stores.
    bool is_result = false;
  };

  signature label;
  reduce_kernel kernel{};
  std::vector<receive_op> receives{};
  std::vector<send_op> sends{};

  signature label_for(std::size_t bytes, dtype type) const {
    return label.is_pairwise ? label.with(bytes, type) : label;
  }

  void forward_last_receive(int peer) {
    receives.back().is_forwarded = true;
    sends.push_back({peer, receives.back().into, receives.size() - 1});
  }
};

}  // namespace stint::detail
