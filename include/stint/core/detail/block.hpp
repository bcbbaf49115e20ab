#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <stint/core/detail/geometry.hpp>
#include <stint/core/dtype.hpp>

namespace stint::detail {

/// A box of a named global tensor: the unit that is saved, offered and restored.
struct piece {
  std::string name{};
  dtype type = dtype::u8;
  dims shape{};
  box region{};

  std::size_t bytes() const {
    return static_cast<std::size_t>(volume(region.extents)) * size_of(type);
  }
};

/// A piece in this process's memory.
struct block : piece {
  std::byte* data = nullptr;
  bool on_host = false;  ///< Otherwise in the device's memory.
  bool held = false;     ///< Whether it has the contents of its state's version.
  std::vector<std::string> split_over{};
};

}  // namespace stint::detail
