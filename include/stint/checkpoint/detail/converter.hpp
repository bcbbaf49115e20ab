#pragma once

#include <cstring>
#include <list>
#include <span>
#include <vector>

#include <stint/checkpoint/detail/chunk_reader.hpp>

namespace stint::detail {

/// Offers sources of F32, F16 or BF16 as another of those types.
class converter {
 public:
  converter() = default;
  converter(const converter&) = delete;
  converter& operator=(const converter&) = delete;
  ~converter() = default;

  static bool handles(dtype type) {
    return type == dtype::f32 || type == dtype::f16 || type == dtype::bf16;
  }

  /// Valid as long as this and `original` are.
  source as(dtype type, const source& original) {
    if (original.part->type == type) return original;
    pieces_.emplace_back(*original.part).type = type;
    return {&pieces_.back(), [this, type, &original](std::size_t chunk, std::span<std::byte> into) {
              const auto width = size_of(original.part->type);
              stored_.resize(into.size() / size_of(type) * width);
              reader_.copy(original, chunk * (chunk_bytes / size_of(type)) * width, stored_, true);
              with_element(original.part->type, [&](auto from) {
                with_element(type, [&](auto to) { convert(from, to, into); });
              });
            }};
  }

 private:
  template <class Visit>
  static void with_element(dtype type, Visit visit) {
    if (type == dtype::f32) visit(float{});
    if (type == dtype::f16) visit(float16{});
    if (type == dtype::bf16) visit(bfloat16{});
  }

  template <class From, class To>
  void convert(From from, To to, std::span<std::byte> into) const {
    const auto* stored = stored_.data();
    for (std::size_t i = 0; i < into.size() / sizeof to; ++i) {
      std::memcpy(&from, stored + i * sizeof from, sizeof from);
      to = static_cast<To>(static_cast<float>(from));
      std::memcpy(&into[i * sizeof to], &to, sizeof to);
    }
  }

  std::list<piece> pieces_;
  chunk_reader reader_{nullptr};
  std::vector<std::byte> stored_;
};

}  // namespace stint::detail
