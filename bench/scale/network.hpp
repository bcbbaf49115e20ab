#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

// The modelled network between any two ranks, for the control tree and for RPCs.
namespace scale::network {

/// One way.
inline constexpr std::chrono::microseconds latency{100};

/// For which a message occupies its sender or receiver: 10 µs, and its bytes at 10 Gbit/s.
inline std::chrono::nanoseconds transfer_time(std::size_t bytes) {
  return std::chrono::nanoseconds{10'000 + static_cast<std::int64_t>(bytes) * 8 / 10};
}

}  // namespace scale::network
