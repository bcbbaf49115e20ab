#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stint/comm/detail/call.hpp>
#include <stint/comm/detail/pipe.hpp>
#include <stint/comm/detail/reduce.hpp>

namespace stint::detail {

/// Goes ahead of a call's data on each pipe, so that ranks which disagree get an error instead of
/// each other's bytes.
struct signature {
  std::uint64_t count = 0;
  std::int32_t root = call::nobody;
  call_kind kind = call_kind::barrier;
  dtype type = dtype::u8;
  reduction op = reduction::sum;
  std::array<std::uint8_t, 49> padding{};

  bool operator==(const signature&) const = default;

  static signature of(const call& request, const_view data) {
    const int root = request.kind == call_kind::broadcast ? request.from : call::nobody;
    return {data.count(), root, request.kind, data.type(), request.op};
  }

  std::string text() const {
    if (kind == call_kind::barrier) return name_of(kind);
    auto arguments = std::to_string(count) + " " + std::string{stint::name_of(type)};
    if (kind <= call_kind::reduce_scatter) arguments += ", " + name_of(op);
    if (root != call::nobody) arguments += ", root " + std::to_string(root);
    return name_of(kind) + "(" + arguments + ")";
  }
};

static_assert(sizeof(signature) == pipe_alignment);

/// The transfers of a call, or of a part of one. Those with one peer and direction happen in
/// order; all else overlaps.
struct schedule {
  struct inflow {
    int peer;
    std::span<std::byte> into;
    /// If set, `into` gets this combined with what arrives.
    const std::byte* operand = nullptr;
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
