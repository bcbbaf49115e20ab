#pragma once

#include <array>
#include <cstdint>
#include <string>

#include <stint/comm/collectives.hpp>

namespace stint::detail {

/// The arguments that all ranks must agree on in a call. The host backend sends them ahead of the
/// data, and the flight recorder logs them.
struct signature {
  std::uint64_t count = 0;
  std::int32_t root = call::nobody;
  call_kind kind = call_kind::barrier;
  dtype type = dtype::u8;
  reduction op = reduction::sum;
  std::array<std::uint8_t, 49> padding{};  ///< To a pipe's alignment.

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

}  // namespace stint::detail
