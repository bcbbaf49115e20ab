#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include <stint/core/detail/block.hpp>
#include <stint/core/detail/lifeline.hpp>
#include <stint/core/error.hpp>
#include <stint/core/time.hpp>
#include <stint/core/version.hpp>
#include <stint/core/view.hpp>

namespace stint {
namespace detail {
struct state_access;

struct state_contents {
  struct small_value {
    void* live;
    std::vector<std::byte> committed;   ///< What its block points at.
    std::vector<std::byte> starting{};  ///< As it was at its first restore.
  };

  std::vector<block> blocks;
  std::set<std::string> names;
  std::map<std::string, small_value> small_values;

  std::uint64_t revision = 0;     ///< Of the list of blocks.
  version at;                     ///< What the held blocks contain.
  std::int64_t confirmed_in = 0;  ///< The last generation that agreed with `at`.
  bool initial = true;            ///< Still has the values that the user gave it.

  /// The places in the order of samples that rollbacks have left out. A restore sets them.
  std::shared_ptr<std::vector<flat_range>> skipped_samples =
      std::make_shared<std::vector<flat_range>>();

  /// How long loaders have kept the loop waiting since the last commit.
  std::shared_ptr<seconds> data_wait = std::make_shared<seconds>();

  detail::lifeline lifeline;

  std::size_t bytes() const {
    std::size_t total = 0;
    for (const auto& each : blocks) total += each.bytes();
    return total;
  }

  void remember_small_values() {
    for (auto& [name, value] : small_values) {
      std::memcpy(value.committed.data(), value.live, value.committed.size());
    }
  }

  void recall_small_values() {
    for (auto& [name, value] : small_values) {
      std::memcpy(value.live, value.committed.data(), value.committed.size());
    }
  }

  void note_starting_small_values() {
    for (auto& [name, value] : small_values) {
      const auto* live = static_cast<const std::byte*>(value.live);
      if (value.starting.empty()) value.starting.assign(live, live + value.committed.size());
    }
  }

  void rewind_small_values() {
    for (auto& [name, value] : small_values) {
      std::memcpy(value.live, value.starting.data(), value.starting.size());
    }
  }

  /// Call before the first write: a half-written state is no source for anybody.
  void invalidate() {
    for (auto& each : blocks) each.held = false;
    initial = false;
  }

  void confirm(version contents, std::int64_t generation) {
    for (auto& each : blocks) each.held = true;
    at = contents;
    confirmed_in = generation;
  }
};
}  // namespace detail

/// Which part of a global tensor a rank holds. The default is a whole, replicated vector.
struct layout {
  /// The global shape. Empty means a vector as long as the view.
  dims shape{};
  /// The default is the whole tensor. Several boxes lie one after another in the view.
  std::variant<std::monostate, box, flat_range, std::vector<box>> region{};
  /// The mesh axes along which ranks hold different parts. Along the others they hold copies.
  std::vector<std::string> split_over{};
  /// Narrows the region to these of its elements, as ZeRO divides a tensor-parallel shard.
  std::optional<flat_range> slice{};
};

/// Everything that training must not lose, as views of the user's memory.
///
/// A state also remembers which step that memory holds, so keep one object for as long as the
/// tensors live. A new state, or a tensor added again, holds nothing until it is restored.
class state {
 public:
  state() = default;
  state(const state&) = delete;
  state& operator=(const state&) = delete;
  state(state&&) = default;
  state& operator=(state&&) = default;
  ~state() = default;

  /// Adds a tensor in the device's memory or, on all its holders, the host's. It may change only
  /// inside `commit`.
  void add(const std::string& name, view data, layout where = {}) {
    if (where.shape.empty()) where.shape = {static_cast<std::int64_t>(data.count())};
    const auto regions = regions_of(name, where, data.count());
    reserve_name(name);
    auto* next = data.data();
    for (const auto& region : regions) {
      const detail::piece part{name, data.type(), where.shape, region};
      contents_.blocks.push_back({part, next, false, false, where.split_over});
      next += part.bytes();
    }
  }

  /// Adds a small host value that is the same on every rank and may change at any time, such as
  /// a data cursor. It is copied at each commit and rolled back to that copy after a fault.
  template <class T>
    requires std::is_trivially_copyable_v<T> && (!std::is_pointer_v<T>) && (!std::ranges::view<T>)
  void add_small(const std::string& name, T& value) {
    reserve_name(name);
    const auto* bytes = reinterpret_cast<const std::byte*>(&value);
    auto& stored = contents_.small_values[name] = {&value, {bytes, bytes + sizeof value}};
    const auto type = detail::find_dtype<T>();
    const dims shape = type ? dims{} : dims{static_cast<std::int64_t>(sizeof value)};
    const detail::piece part{name, type.value_or(dtype::u8), shape, detail::whole_box(shape)};
    contents_.blocks.push_back({part, stored.committed.data(), true});
  }

  /// Forgets a tensor, so that it can be added again with another layout. Call it between
  /// `join` and `restore`. An unknown name is ignored.
  void remove(const std::string& name) {
    std::erase_if(contents_.blocks, [&](const auto& each) { return each.name == name; });
    contents_.small_values.erase(name);
    contents_.revision += contents_.names.erase(name);
  }

 private:
  friend detail::state_access;

  void reserve_name(const std::string& name) {
    const auto printable = [](char c) { return c >= ' ' && c <= '~'; };
    if (name.empty() || name == "__metadata__" || !std::ranges::all_of(name, printable)) {
      throw config_error{"'" + name + "' cannot name a tensor: use printable ASCII"};
    }
    if (!contents_.names.insert(name).second) {
      throw config_error{"the state already has '" + name + "'; remove it first"};
    }
    ++contents_.revision;
  }

  static bool lies_within(flat_range range, std::int64_t count) {
    return 0 <= range.begin && range.begin <= range.end && range.end <= count;
  }

  static std::int64_t volume_of(const std::vector<box>& boxes) {
    std::int64_t total = 0;
    for (const auto& each : boxes) total += detail::volume(each.extents);
    return total;
  }

  static bool any_overlap(const std::vector<box>& boxes) {
    for (std::size_t i = 0; i < boxes.size(); ++i) {
      for (std::size_t j = 0; j < i; ++j) {
        if (detail::intersect(boxes[i], boxes[j])) return true;
      }
    }
    return false;
  }

  /// `range` counts through the boxes, one after another.
  static std::vector<box> slice_of(const std::vector<box>& boxes, flat_range range) {
    std::vector<box> parts;
    for (const auto& outer : boxes) {
      const auto count = detail::volume(outer.extents);
      const flat_range inside{std::max<std::int64_t>(range.begin, 0), std::min(range.end, count)};
      for (auto& part : detail::boxes_of(inside, outer.extents)) {
        for (std::size_t d = 0; d < part.offsets.size(); ++d) part.offsets[d] += outer.offsets[d];
        parts.push_back(std::move(part));
      }
      range = {range.begin - count, range.end - count};
    }
    return parts;
  }

  static std::vector<box> regions_of(const std::string& name, const layout& where,
                                     std::size_t count) {
    const auto refusal = [&](const std::string& problem) {
      return config_error{"tensor '" + name + "' of shape " + detail::to_text(where.shape) + ": " +
                          problem};
    };
    if (!detail::is_valid_shape(where.shape)) throw refusal("the shape is negative or too large");
    std::vector<box> regions{detail::whole_box(where.shape)};
    if (const auto* part = std::get_if<box>(&where.region)) {
      if (!detail::fits(*part, where.shape)) throw refusal("its box lies outside it");
      regions = {*part};
    } else if (const auto* range = std::get_if<flat_range>(&where.region)) {
      if (!lies_within(*range, detail::volume(where.shape))) {
        throw refusal("its flat range lies outside it");
      }
      regions = detail::boxes_of(*range, where.shape);
    } else if (const auto* parts = std::get_if<std::vector<box>>(&where.region)) {
      const auto fits = [&](const box& each) { return detail::fits(each, where.shape); };
      if (!std::ranges::all_of(*parts, fits)) throw refusal("one of its boxes lies outside it");
      if (any_overlap(*parts)) throw refusal("its boxes overlap");
      regions = *parts;
    }
    if (const auto& slice = where.slice) {
      if (!lies_within(*slice, volume_of(regions))) throw refusal("its slice exceeds its region");
      regions = slice_of(regions, *slice);
    }
    if (regions.empty()) regions = {detail::whole_box(dims(where.shape.size()))};
    const auto elements = volume_of(regions);
    if (elements != static_cast<std::int64_t>(count)) {
      throw refusal("its region has " + std::to_string(elements) + " elements but its view has " +
                    std::to_string(count));
    }
    if (where.split_over.empty() && elements != detail::volume(where.shape)) {
      throw refusal("this rank holds only a part, so name the axes in split_over");
    }
    return regions;
  }

  detail::state_contents contents_;
};

struct detail::state_access {
  static state_contents& of(state& whole) { return whole.contents_; }
  static const state_contents& of(const state& whole) { return whole.contents_; }
};

}  // namespace stint
