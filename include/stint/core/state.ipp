#include <algorithm>
#include <cstddef>
#include <cstdint>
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

inline bool any_overlap(const std::vector<box>& boxes) {
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      if (intersect(boxes[i], boxes[j])) return true;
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
    for (auto& part : boxes_of(inside, outer.extents)) {
      for (std::size_t d = 0; d < part.offsets.size(); ++d) part.offsets[d] += outer.offsets[d];
      parts.push_back(std::move(part));
    }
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

}  // namespace detail

state::state() = default;
state::~state() = default;

void state::add(const std::string& name, view data, layout where) {
  if (where.shape.empty()) where.shape = {static_cast<std::int64_t>(data.count())};
  const auto regions = detail::regions_of(name, where, data.count());
  reserve_name(name);
  auto* next = data.data();
  for (const auto& region : regions) {
    const detail::piece part{name, data.type(), where.shape, region};
    contents_.blocks.push_back({part, next, false, false, where.split_over});
    next += part.bytes();
  }
}

void state::add_small_bytes(const std::string& name, std::span<std::byte> value,
                            std::optional<dtype> type) {
  reserve_name(name);
  auto& stored = contents_.small_values[name] = {value.data(), {value.begin(), value.end()}};
  const dims shape = type ? dims{} : dims{std::ssize(value)};
  const detail::piece part{name, type.value_or(dtype::u8), shape, detail::whole_box(shape)};
  contents_.blocks.push_back({part, stored.committed.data(), true});
}

void state::remove(const std::string& name) {
  std::erase_if(contents_.blocks, [&](const auto& each) { return each.name == name; });
  contents_.small_values.erase(name);
  contents_.vectors.erase(name);
  contents_.revision += contents_.names.erase(name);
}

void state::reserve_name(const std::string& name) {
  const auto printable = [](char c) { return c >= ' ' && c <= '~'; };
  if (name.empty() || name == "__metadata__" || !std::ranges::all_of(name, printable)) {
    throw config_error{"'" + name + "' cannot name a tensor: use printable ASCII"};
  }
  if (!contents_.names.insert(name).second) {
    throw config_error{"the state already has '" + name + "'; remove it first"};
  }
  ++contents_.revision;
}

}  // namespace stint
