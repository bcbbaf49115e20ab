#pragma once

#include <concepts>
#include <cstddef>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>

#include <stint/core/dtype.hpp>
#include <stint/core/error.hpp>

namespace stint {

/// Contiguous elements in host or device memory, not owned. Made from any contiguous range, or
/// from a pointer, a count and a dtype.
template <class Byte>
class basic_view {
  using pointer = std::conditional_t<std::is_const_v<Byte>, const void*, void*>;

 public:
  basic_view() = default;

  basic_view(pointer data, std::size_t count, dtype type)
      : data_{static_cast<Byte*>(data)}, count_{count}, type_{type} {}

  template <std::ranges::contiguous_range Range>
    requires std::ranges::borrowed_range<Range> && element<std::ranges::range_value_t<Range>> &&
             std::convertible_to<std::remove_reference_t<std::ranges::range_reference_t<Range>>*,
                                 pointer>
  basic_view(Range&& range)
      : basic_view{std::ranges::data(range), std::ranges::size(range),
                   dtype_of<std::ranges::range_value_t<Range>>} {}

  template <class Other>
    requires std::convertible_to<Other*, Byte*>
  basic_view(basic_view<Other> other) : basic_view{other.data(), other.count(), other.type()} {}

  Byte* data() const { return data_; }
  std::size_t count() const { return count_; }
  std::size_t bytes() const { return count_ * size_of(type_); }
  dtype type() const { return type_; }

  /// The elements, which must be of that type.
  template <element T>
  auto as() const {
    if (dtype_of<T> != type_) {
      throw config_error{"a view of " + std::string{name_of(type_)} + " elements was read as " +
                         std::string{name_of(dtype_of<T>)}};
    }
    return std::span{
        reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(data_), count_};
  }

  basic_view slice(std::size_t first, std::size_t count) const {
    return {data_ + first * size_of(type_), count, type_};
  }

 private:
  Byte* data_ = nullptr;
  std::size_t count_ = 0;
  dtype type_ = dtype::u8;
};

using view = basic_view<std::byte>;
using const_view = basic_view<const std::byte>;

}  // namespace stint
