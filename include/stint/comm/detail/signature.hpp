#pragma once

#include <array>
#include <cstdint>
#include <string>

#include <stint/comm/call.hpp>

namespace stint::detail {

/// Adds a value to a digest, in a way that is the same in every build.
constexpr std::uint64_t extend_digest(std::uint64_t digest, std::uint64_t value) {
  const auto product = (digest ^ value) * 0x9e3779b97f4a7c15 + 1;
  return product ^ (product >> 32U);
}

/// The arguments that all ranks must agree on in a call. The host backend sends them ahead of the
/// data, and the flight recorder logs them.
struct signature {
  std::uint64_t count = 0;
  std::uint64_t counts_digest = 0;  ///< Of an all-gather or a reduce-scatter with unequal slices.
  std::int32_t root = call::nobody;
  call_kind kind = call_kind::barrier;
  dtype type = dtype::u8;
  reduction op = reduction::sum;
  /// Only the two ends of each transfer agree on its size, so the call as a whole has no count.
  bool is_pairwise = false;
  std::array<std::uint8_t, 40> padding{};  ///< To a pipe's alignment.

  bool operator==(const signature&) const = default;

  static signature of(const operation& request) {
    signature made{.root = request.root(), .kind = request.kind, .op = request.op};
    const bool is_uneven = !request.counts.empty() && made.root == call::nobody;
    made.is_pairwise = request.kind == call_kind::send_receive ||
                       (request.kind == call_kind::all_to_all && is_uneven);
    if (made.is_pairwise) return made;
    made.type = request.in.type();
    made.count = request.in.count();
    if (!is_uneven) return made;
    if (request.kind == call_kind::all_gather) made.count = request.out.count();
    for (const auto each : request.counts) {
      made.counts_digest = extend_digest(made.counts_digest, each);
    }
    return made;
  }

  /// The signature of one transfer of a pairwise call. An empty transfer may have any dtype.
  signature with(std::size_t bytes, dtype elements) const {
    auto made = *this;
    made.count = bytes / size_of(elements);
    made.type = bytes > 0 ? elements : dtype::u8;
    return made;
  }

  std::uint64_t digest() const {
    std::uint64_t all = 0;
    for (const auto each : {count, counts_digest, std::uint64_t(root), std::uint64_t(kind),
                            std::uint64_t(type), std::uint64_t(op), std::uint64_t(is_pairwise)}) {
      all = extend_digest(all, each);
    }
    return all;
  }

  std::string text() const {
    auto name = name_of(kind, root);
    if (kind == call_kind::barrier || (is_pairwise && count == 0)) return name;
    auto arguments = elements_text(count, type);
    if (counts_digest != 0) {
      arguments += " in all, counts with checksum " + std::to_string(counts_digest % 1'000'000);
    }
    if (kind <= call_kind::reduce_scatter) arguments += ", " + name_of(op);
    if (root != call::nobody) arguments += ", root " + std::to_string(root);
    return name + "(" + arguments + ")";
  }
};

}  // namespace stint::detail
