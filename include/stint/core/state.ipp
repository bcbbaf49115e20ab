#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <stint/core/detail/block.hpp>
#include <stint/core/error.hpp>
#include <stint/core/layout.hpp>
#include <stint/core/state.hpp>

// Adds to a state. The `layout` that a user gives is checked, and turned into boxes.
namespace stint {
namespace detail {

inline bool lies_within(flat_range range, std::int64_t count) {
  return 0 <= range.begin && range.begin <= range.end && range.end <= count;
}

inline std::int64_t volume_of(const std::vector<box>& boxes) {
  std::int64_t total = 0;
  for (const auto& each : boxes) total += volume(each.extents);
  return total;
}

/// Sweeps along the dimension in which the boxes begin at the most places, and compares only those
/// that meet there.
inline bool any_overlap(std::vector<box> boxes) {
  if (boxes.size() < 2 || boxes[0].offsets.empty()) return boxes.size() > 1;
  std::vector<std::set<std::int64_t>> starts(boxes[0].offsets.size());
  for (const auto& each : boxes) {
    for (std::size_t d = 0; d < starts.size(); ++d) starts[d].insert(each.offsets[d]);
  }
  const auto d = static_cast<std::size_t>(
      std::ranges::max_element(starts, {}, &std::set<std::int64_t>::size) - starts.begin());
  std::ranges::sort(boxes, {}, [d](const box& each) { return each.offsets[d]; });
  for (auto one = boxes.begin(); one != boxes.end(); ++one) {
    const auto end = one->offsets[d] + one->extents[d];
    for (auto other = one + 1; other != boxes.end() && other->offsets[d] < end; ++other) {
      if (overlap(*one, *other)) return true;
    }
  }
  return false;
}

/// The boxes that hold `range`, which counts through the elements of `boxes` one after another.
inline std::vector<box> slice_of(const std::vector<box>& boxes, flat_range range) {
  std::vector<box> parts;
  for (const auto& outer : boxes) {
    const auto count = volume(outer.extents);
    const flat_range inside{std::max<std::int64_t>(range.begin, 0), std::min(range.end, count)};
    std::ranges::move(boxes_within(outer, inside), std::back_inserter(parts));
    range = {range.begin - count, range.end - count};
  }
  return parts;
}

/// The boxes that a view of `count` elements holds. Throws `config_error` if they do not add up.
inline std::vector<box> regions_of(const std::string& name, const layout& where,
                                   std::size_t count) {
  const auto refusal = [&](const std::string& problem) {
    return config_error{"tensor '" + name + "' of shape " + to_text(where.shape) + ": " + problem};
  };
  if (!is_valid_shape(where.shape)) throw refusal("the shape is negative or too large");
  std::vector<box> regions{whole_box(where.shape)};
  if (const auto* part = std::get_if<box>(&where.region)) {
    if (!fits(*part, where.shape)) throw refusal("its box lies outside it");
    regions = {*part};
  } else if (const auto* range = std::get_if<flat_range>(&where.region)) {
    if (!lies_within(*range, volume(where.shape))) {
      throw refusal("its flat range lies outside it");
    }
    regions = boxes_of(*range, where.shape);
  } else if (const auto* parts = std::get_if<std::vector<box>>(&where.region)) {
    const auto inside = [&](const box& each) { return fits(each, where.shape); };
    if (!std::ranges::all_of(*parts, inside)) throw refusal("one of its boxes lies outside it");
    if (any_overlap(*parts)) throw refusal("its boxes overlap");
    regions = *parts;
  }
  if (const auto& slice = where.slice) {
    if (!lies_within(*slice, volume_of(regions))) throw refusal("its slice exceeds its region");
    regions = slice_of(regions, *slice);
  }
  if (regions.empty()) regions = {whole_box(dims(where.shape.size()))};
  const auto elements = volume_of(regions);
  if (elements != static_cast<std::int64_t>(count)) {
    throw refusal("its region has " + std::to_string(elements) + " elements but its view has " +
                  std::to_string(count));
  }
  if (where.split_over.empty() && elements != volume(where.shape)) {
    throw refusal("this rank holds only a part, so name the axes in split_over");
  }
  return regions;
}

/// A box of values as a box of elements. Throws `config_error` if an edge cuts an element in two.
inline box packed(const std::string& name, box values, dtype type) {
  if (values_per_element(type) == 1) return values;
  auto offsets = in_elements(values.offsets, type);
  auto extents = in_elements(values.extents, type);
  if (offsets && extents) return {std::move(*offsets), std::move(*extents)};
  throw config_error{"tensor '" + name + "' is cut inside a byte by the box of " +
                     to_text(values.extents) + " at " + to_text(values.offsets) +
                     "; F4 has two values in each, so keep the last dimension and its cuts even"};
}

/// The box of whose elements the layout takes a flat range, or null.
inline std::shared_ptr<const box> sliced_box_of(const std::string& name, const layout& where,
                                                dtype type) {
  const auto* part = std::get_if<box>(&where.region);
  const bool is_flat = where.slice || std::holds_alternative<flat_range>(where.region);
  if (!is_flat || std::holds_alternative<std::vector<box>>(where.region)) return nullptr;
  return std::make_shared<box>(
      packed(name, part != nullptr ? *part : whole_box(where.shape), type));
}

}  // namespace detail

state::state() = default;
state::~state() = default;

void state::add(const std::string& name, view data, layout where) {
  const auto type = data.type();
  const auto values = data.count() * static_cast<std::size_t>(detail::values_per_element(type));
  if (where.shape.empty()) where.shape = {static_cast<std::int64_t>(values)};
  auto regions = detail::regions_of(name, where, values);
  const auto shape = detail::packed(name, detail::whole_box(where.shape), type).extents;
  for (auto& region : regions) region = detail::packed(name, std::move(region), type);
  const auto sliced = detail::sliced_box_of(name, where, type);
  reserve_name(name);
  auto* next = data.data();
  for (auto& region : regions) {
    detail::piece part{name, type, shape, std::move(region)};
    auto* start = std::exchange(next, next + part.bytes());
    contents_.blocks.add({std::move(part), start, false, where.split_over, sliced});
  }
}

void state::add_small_view(const std::string& name, view value, const dims& shape) {
  reserve_name(name);
  auto* live = value.data();
  auto& stored = contents_.small_values[name] = {live, {live, live + value.bytes()}};
  const detail::piece part{name, value.type(), shape, detail::whole_box(shape)};
  contents_.blocks.add({part, stored.committed.data(), true});
}

void state::remove(const std::string& name) {
  if (contents_.names.erase(name) == 0) return;
  contents_.name_bytes -= name.size();
  contents_.blocks.remove(name);
  contents_.small_values.erase(name);
  contents_.vectors.erase(name);
  contents_.borrowed.erase(name);
}

void state::reserve_name(const std::string& name) {
  const auto printable = [](char c) { return c >= ' ' && c <= '~'; };
  if (name.empty() || name == "__metadata__" || !std::ranges::all_of(name, printable)) {
    throw config_error{"'" + name + "' cannot name a tensor: use printable ASCII"};
  }
  if (contents_.name_bytes + name.size() > max_name_bytes) {
    throw config_error{"with '" + name.substr(0, 80) +
                       "' a state's names are past their limit of 16 MiB; use shorter ones"};
  }
  if (contents_.names.size() == max_tensors) {
    throw config_error{"'" + name + "' is past a state's limit of " + std::to_string(max_tensors) +
                       " tensors; add small ones as one flat tensor"};
  }
  if (!contents_.names.insert(name).second) {
    throw config_error{"the state already has '" + name + "'; remove it first"};
  }
  contents_.name_bytes += name.size();
}

}  // namespace stint
