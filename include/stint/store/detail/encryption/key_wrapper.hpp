#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include <stint/store/detail/encryption/cipher.hpp>

namespace stint::detail {

/// What turns a data key into bytes that may be stored, and back. Any thread may call.
struct key_wrapper {
  /// The numbers are part of the format.
  enum class method : std::uint8_t { file = 1, command = 2 };

  method how;
  std::string name;  ///< For messages.
  std::function<byte_string(const secret& key)> wrap;
  /// Nothing if another key wrapped it.
  std::function<std::optional<secret>(std::span<const std::byte> wrapped)> unwrap;
};

}  // namespace stint::detail
