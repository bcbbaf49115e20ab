#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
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

/// Shapes and offsets count elements within the library, and values outside it. The two differ only
/// in the last dimension of a packed type.
inline dims in_values(dims elements, dtype type) {
  if (!elements.empty()) elements.back() *= values_per_element(type);
  return elements;
}

/// Nothing if the last dimension ends inside an element.
inline std::optional<dims> in_elements(dims values, dtype type) {
  const auto last = values.empty() ? 1 : values.back();
  if (last % values_per_element(type) != 0) return std::nullopt;
  if (!values.empty()) values.back() /= values_per_element(type);
  return values;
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

/// What two boxes have in common along one dimension. It may be empty, or inverted.
inline flat_range common_range(const box& a, const box& b, std::size_t d) {
  return {std::max(a.offsets[d], b.offsets[d]),
          std::min(a.offsets[d] + a.extents[d], b.offsets[d] + b.extents[d])};
}

inline bool overlap(const box& a, const box& b) {
  for (std::size_t d = 0; d < a.offsets.size(); ++d) {
    if (const auto [begin, end] = common_range(a, b, d); begin >= end) return false;
  }
  return true;
}

inline std::optional<box> intersect(const box& a, const box& b) {
  if (!overlap(a, b)) return std::nullopt;
  box common = a;
  for (std::size_t d = 0; d < a.offsets.size(); ++d) {
    const auto [begin, end] = common_range(a, b, d);
    common.offsets[d] = begin;
    common.extents[d] = end - begin;
  }
  return common;
}

/// Where the element with these coordinates lies among those of `holder`.
inline std::int64_t index_in(const box& holder, const dims& at) {
  std::int64_t index = 0;
  for (std::size_t d = 0; d < at.size(); ++d) {
    index = index * holder.extents[d] + at[d] - holder.offsets[d];
  }
  return index;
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

/// The same for a range of the elements of `outer`.
inline std::vector<box> boxes_within(const box& outer, flat_range range) {
  auto parts = boxes_of(range, outer.extents);
  for (auto& part : parts) {
    for (std::size_t d = 0; d < part.offsets.size(); ++d) part.offsets[d] += outer.offsets[d];
  }
  return parts;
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
  auto left = volume(part.extents);
  if (left == 0) return;
  if (left == run) return visit(index_in(from, part.offsets), index_in(to, part.offsets), run);
  for (dims at = part.offsets; left > 0; left -= run) {
    visit(index_in(from, at), index_in(to, at), run);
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
  std::vector<std::string> split_over{};
  /// If the tensor's blocks are a flat range of the elements of one box, that box.
  std::shared_ptr<const box> sliced{};
};

}  // namespace stint::detail
