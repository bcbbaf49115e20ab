#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stint/core/box.hpp>
#include <stint/core/dtype.hpp>

// The parts into which saves and restores cut tensors, and the arithmetic on shapes and boxes with
// which they do so.
namespace stint::detail {

inline std::int64_t volume(const dims& extents) {
  std::int64_t product = 1;
  for (const auto extent : extents) product *= extent;
  return product;
}

/// Whether a shape has no negative extent, and a size in bytes that cannot overflow.
inline bool is_valid_shape(const dims& shape) {
  std::int64_t room = std::int64_t{1} << 56U;
  for (const auto extent : shape) {
    if (extent < 0 || extent > room) return false;
    room /= std::max<std::int64_t>(extent, 1);
  }
  return true;
}

inline box whole_box(const dims& shape) { return {dims(shape.size()), shape}; }

inline bool fits(const box& part, const dims& shape) {
  if (part.offsets.size() != shape.size() || part.extents.size() != shape.size()) return false;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (part.offsets[d] < 0 || part.extents[d] < 0) return false;
    if (part.extents[d] > shape[d] - part.offsets[d]) return false;
  }
  return true;
}

inline std::optional<box> intersect(const box& a, const box& b) {
  box common = a;
  for (std::size_t d = 0; d < a.offsets.size(); ++d) {
    const auto end = std::min(a.offsets[d] + a.extents[d], b.offsets[d] + b.extents[d]);
    common.offsets[d] = std::max(a.offsets[d], b.offsets[d]);
    common.extents[d] = end - common.offsets[d];
    if (common.extents[d] <= 0) return std::nullopt;
  }
  return common;
}

/// Appends disjoint boxes that cover what `hole` leaves of `outer`, which contains it.
inline void subtract(box outer, const box& hole, std::vector<box>& rest) {
  for (std::size_t d = 0; d < outer.offsets.size(); ++d) {
    const auto keep = [&](std::int64_t begin, std::int64_t end) {
      if (begin == end) return;
      box& side = rest.emplace_back(outer);
      side.offsets[d] = begin;
      side.extents[d] = end - begin;
    };
    keep(outer.offsets[d], hole.offsets[d]);
    keep(hole.offsets[d] + hole.extents[d], outer.offsets[d] + outer.extents[d]);
    outer.offsets[d] = hole.offsets[d];
    outer.extents[d] = hole.extents[d];
  }
}

/// The fewest boxes that, laid one after another, hold the elements of `range` in order.
inline std::vector<box> boxes_of(flat_range range, const dims& shape) {
  if (shape.empty()) return std::vector<box>(static_cast<std::size_t>(range.end - range.begin));
  std::vector<box> boxes;
  for (auto at = range.begin; at < range.end;) {
    box next{dims(shape.size()), dims(shape.size(), 1)};
    std::int64_t stride = 1;
    bool growing = true;
    for (auto d = shape.size(); d-- > 0; stride *= shape[d]) {
      next.offsets[d] = at / stride % shape[d];
      const auto available = std::min(shape[d] - next.offsets[d], (range.end - at) / stride);
      if (growing && available > 0) next.extents[d] = available;
      growing = growing && available == shape[d];
    }
    at += volume(next.extents);
    boxes.push_back(std::move(next));
  }
  return boxes;
}

struct run_shape {
  std::size_t outer_dimensions;
  std::int64_t length;
};

/// The longest runs of `part` that are contiguous in both `from` and `to`.
inline run_shape runs_of(const box& part, const box& from, const box& to) {
  auto outer = part.extents.size();
  std::int64_t length = 1;
  while (outer > 0) {
    const auto extent = part.extents[--outer];
    length *= extent;
    if (extent != from.extents[outer] || extent != to.extents[outer]) break;
  }
  return {outer, length};
}

inline bool is_one_run(const box& part, const box& from, const box& to) {
  return runs_of(part, from, to).length == volume(part.extents);
}

/// Calls `visit(from_index, to_index, count)` for each of those runs, in rising order.
template <class Visit>
void for_each_run(const box& part, const box& from, const box& to, Visit visit) {
  const auto [outer, run] = runs_of(part, from, to);
  dims at = part.offsets;
  const auto index_in = [&](const box& holder) {
    std::int64_t index = 0;
    for (std::size_t d = 0; d < at.size(); ++d) {
      index = index * holder.extents[d] + at[d] - holder.offsets[d];
    }
    return index;
  };
  for (auto left = volume(part.extents); left > 0; left -= run) {
    visit(index_in(from), index_in(to), run);
    for (auto d = outer; d-- > 0;) {
      if (++at[d] < part.offsets[d] + part.extents[d]) break;
      at[d] = part.offsets[d];
    }
  }
}

inline std::string to_text(const dims& numbers) {
  std::string text;
  for (const auto number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "[" + text + "]";
}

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

/// Bytes that are contiguous both in a donor rank's device memory and in this rank's, so that
/// recovery can move them as one message of the communicator.
struct direct_run {
  int donor = 0;
  std::size_t index = 0;   ///< Among the donor's blocks.
  std::size_t offset = 0;  ///< In that block.
  std::span<std::byte> to{};
};

}  // namespace stint::detail
