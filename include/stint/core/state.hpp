#pragma once

#include <any>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/core/detail/block_list.hpp>
#include <stint/core/detail/lifetime_token.hpp>
#include <stint/core/detail/state_watches.hpp>
#include <stint/core/detail/value_bits.hpp>
#include <stint/core/error.hpp>
#include <stint/core/fingerprint.hpp>
#include <stint/core/layout.hpp>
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
    fingerprint order{};            ///< For a data cursor, what decides the samples that it counts.
    std::shared_ptr<void> owner{};  ///< Keeps `live` valid, if the library has allocated it.
    /// What ranks compare of a copy. Null if they may differ.
    std::vector<std::byte> (*value_bits)(const std::byte*) = nullptr;

    bool has_changed() const { return std::memcmp(live, committed.data(), committed.size()) != 0; }
  };

  block_list blocks;
  std::set<std::string> names;
  std::size_t name_bytes = 0;
  std::map<std::string, small_value> small_values;
  std::map<std::string, vector_watch> vectors;  ///< Those that tensors were added as.
  /// For a framework's tensors. Each keeps the memory alive, and tells if nothing else does.
  std::map<std::string, std::function<bool()>> borrowed;
  /// The memory behind tensors that the library has allocated, such as sharded parameters.
  std::vector<std::any> owned;

  version at;                     ///< What the held blocks contain.
  std::int64_t confirmed_in = 0;  ///< The last generation that agreed with `at`.
  bool initial = true;            ///< Still has the values that the user gave it.

  /// The places in the order of samples that rollbacks have left out. A restore sets them.
  std::shared_ptr<std::vector<flat_range>> skipped_samples =
      std::make_shared<std::vector<flat_range>>();

  /// How long loaders have kept the loop waiting since the last commit.
  std::shared_ptr<seconds> data_wait = std::make_shared<seconds>();

  lifetime_token lifetime;

  std::size_t bytes() const {
    std::size_t total = 0;
    for (const auto& each : blocks) total += each.bytes();
    return total;
  }

  /// The orders of all data cursors, with names such as `sampler.cursor.seed`.
  fingerprint data_order() const {
    fingerprint all;
    for (const auto& [name, value] : small_values) {
      for (const auto& [part, text] : value.order)
        all[std::string{name}.append(".").append(part)] = text;
    }
    return all;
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
    blocks.hold_none();
    initial = false;
  }

  void confirm(version contents, std::int64_t generation) {
    blocks.hold_all();
    at = contents;
    confirmed_in = generation;
  }
};
}  // namespace detail

/// Everything that training must not lose, as views of the user's memory.
///
/// A state also remembers which step that memory holds, so keep one object for as long as the
/// tensors live. A new state, or a tensor added again, holds nothing until it is restored.
class state {
 public:
  static constexpr std::size_t max_tensors = 500'000;
  static constexpr std::size_t max_name_bytes = std::size_t{16} << 20U;  ///< Of all names together.

  STINT_INLINE state();
  state(const state&) = delete;
  state& operator=(const state&) = delete;
  state(state&&) = default;
  state& operator=(state&&) = default;
  STINT_INLINE ~state();

  /// Adds a tensor in the device's memory or, on all its holders, the host's. It may change only
  /// inside `commit`.
  STINT_INLINE void add(const std::string& name, view data, layout where = {});

  /// The same. A job also notices if the vector is given other memory.
  template <element T, class Allocator>
  void add(const std::string& name, std::vector<T, Allocator>& data, layout where = {}) {
    add(name, view{data}, std::move(where));
    contents_.vectors.try_emplace(name, &data, data);
  }

  /// Adds a small host value that is the same on every rank and may change anywhere within a step,
  /// such as a data cursor. It is copied at each commit and rolled back to that copy after a fault.
  template <class T>
    requires std::is_trivially_copyable_v<T> && (!std::is_pointer_v<T>) && (!std::ranges::view<T>)
  void add_small(const std::string& name, T& value) {
    if constexpr (element<T>) {
      add_small_view(name, std::span{&value, 1}, {});
    } else {
      add_small_view(name, std::as_writable_bytes(std::span{&value, 1}), {sizeof value});
    }
    contents_.small_values.at(name).value_bits = &detail::value_bits_of<T>;
  }

  /// Forgets a tensor, so that it can be added again with another layout. Call it between
  /// `join` and `restore`. An unknown name is ignored.
  STINT_INLINE void remove(const std::string& name);

 private:
  friend detail::state_access;

  STINT_INLINE void add_small_view(const std::string& name, view value, const dims& shape);
  STINT_INLINE void reserve_name(const std::string& name);

  detail::state_contents contents_;
};

struct detail::state_access {
  static state_contents& of(state& whole) { return whole.contents_; }
  static const state_contents& of(const state& whole) { return whole.contents_; }

  /// A small value whose type is known only at run time. Ranks do not compare it.
  static void add_small(state& whole, const std::string& name, view value, const dims& shape) {
    whole.add_small_view(name, value, shape);
  }
};

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/core/state.ipp>
#endif
