#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include <stint/comm/call.hpp>

// The checks of a call's arguments. Each throws `config_error`.
namespace stint::detail {

inline std::string elements_text(const_view data) {
  return elements_text(data.count(), data.type());
}

inline bool views_overlap(const_view a, const_view b) {
  const std::less<> before;
  return a.bytes() > 0 && b.bytes() > 0 && before(a.data(), b.data() + b.bytes()) &&
         before(b.data(), a.data() + a.bytes());
}

/// An empty view may have any dtype.
inline bool has_elements(const_view data, std::size_t count, dtype type) {
  return data.count() == count && (count == 0 || data.type() == type);
}

inline void require_reducible(dtype type, reduction op) {
  const bool is_integer = with_element_type(type, []<class T>(T) { return std::integral<T>; });
  if (!is_integer || op != reduction::average) return;
  throw config_error{"an average needs a floating-point dtype; sum these " +
                     std::string{stint::name_of(type)} + " elements, and divide"};
}

inline void require_equal_slices(const char* name, const_view slice, const_view whole,
                                 std::size_t ranks) {
  if (slice.type() == whole.type() && slice.count() * ranks == whole.count()) return;
  throw config_error{std::string{name} + ": " + std::to_string(ranks) + " slices of " +
                     elements_text(slice) + " do not make " + elements_text(whole)};
}

/// There is a count for each rank, and they add up to the whole.
inline void require_counts(const char* name, std::span<const std::size_t> counts, const_view whole,
                           std::size_t ranks) {
  if (counts.size() != ranks) {
    throw config_error{std::string{name} + " needs a count for each of the " +
                       std::to_string(ranks) + " ranks, not " + std::to_string(counts.size())};
  }
  std::size_t total = 0;
  for (const auto each : counts) {
    if (__builtin_add_overflow(total, each, &total)) total = SIZE_MAX;
  }
  if (total == whole.count()) return;
  throw config_error{std::string{name} + ": the counts add up to " + std::to_string(total) +
                     " elements, but their buffer has " + elements_text(whole)};
}

/// `given` has the elements of `own`, which is this rank's slice of `whole`, and is either that
/// slice or apart from the whole.
inline void require_own_slice(const char* name, const_view given, const_view own,
                              const_view whole) {
  if (!has_elements(given, own.count(), own.type())) {
    throw config_error{std::string{name} + ": this rank's slice is " + elements_text(own) +
                       ", but its buffer has " + elements_text(given)};
  }
  if (given.data() == own.data() || !views_overlap(given, whole)) return;
  throw config_error{std::string{name} + ": the buffers may overlap only in this rank's slice"};
}

}  // namespace stint::detail
