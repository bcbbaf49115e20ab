#pragma once

#include <cstdint>

namespace stint {

/// Where a restore found the state. It is the same on every rank.
enum class restored_from : std::uint8_t {
  own_memory,      ///< Every rank already had its part.
  peers,           ///< Some ranks were healed by others.
  snapshot,        ///< The live ranks did not cover the state, but host memory did.
  checkpoint,      ///< Nor did that.
  initial_values,  ///< A new run: copies were made equal to the lowest rank's.
};

constexpr const char* name_of(restored_from source) {
  switch (source) {
    case restored_from::own_memory:
      return "own memory";
    case restored_from::peers:
      return "peers";
    case restored_from::snapshot:
      return "snapshot";
    case restored_from::checkpoint:
      return "checkpoint";
    default:
      return "initial values";
  }
}

}  // namespace stint
