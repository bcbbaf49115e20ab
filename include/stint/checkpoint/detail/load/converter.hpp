#pragma once

#include <cstring>
#include <list>
#include <span>
#include <vector>

#include <stint/checkpoint/detail/load/chunk_reader.hpp>

namespace stint::detail {

/// Presents a source of F32, F16 or BF16 as another of those types, for `load_pretrained`.
class converter {
 public:
  converter() = default;
  converter(const converter&) = delete;
  converter& operator=(const converter&) = delete;
  ~converter() = default;

  static bool handles(dtype type) {
    return type == dtype::f32 || type == dtype::f16 || type == dtype::bf16;
  }

  /// The converted source, which is valid as long as this converter and `original` are.
  source as(dtype type, const source& original) {
    if (original.part->type == type) return original;
    pieces_.emplace_back(*original.part).type = type;
    return {&pieces_.back(), [this, type, &original](std::size_t chunk, std::span<std::byte> into) {
              const auto width = size_of(original.part->type);
              const auto* stored = load(original, chunk * (chunk_bytes / size_of(type)) * width,
                                        into.size() / size_of(type) * width);
              with_element(original.part->type, [&](auto from) {
                with_element(type, [&](auto to) { convert(from, stored, to, into); });
              });
            }};
  }

 private:
  /// Reads stored bytes: up to two chunks, or half of one, whose other half is kept for the next
  /// call.
  const std::byte* load(const source& from, std::size_t offset, std::size_t bytes) {
    const chunk_id first{&from, offset / chunk_bytes};
    if (loaded_ != first) {
      loaded_ = {};
      stored_.resize(2 * chunk_bytes);
      for (auto number = first.number; number < chunks_in(offset + bytes); ++number) {
        from.read_chunk(number, {&stored_[(number - first.number) * chunk_bytes],
                                 size_of_chunk(number, from.part->bytes())});
      }
      if (bytes <= chunk_bytes / 2) loaded_ = first;
    }
    return &stored_[offset % chunk_bytes];
  }

  template <class Visit>
  static void with_element(dtype type, Visit visit) {
    if (type == dtype::f32) visit(float{});
    if (type == dtype::f16) visit(float16{});
    if (type == dtype::bf16) visit(bfloat16{});
  }

  template <class From, class To>
  static void convert(From from, const std::byte* stored, To to, std::span<std::byte> into) {
    for (std::size_t i = 0; i < into.size() / sizeof to; ++i) {
      std::memcpy(&from, stored + i * sizeof from, sizeof from);
      to = static_cast<To>(static_cast<float>(from));
      std::memcpy(&into[i * sizeof to], &to, sizeof to);
    }
  }

  std::list<piece> pieces_;
  chunk_id loaded_;
  std::vector<std::byte> stored_;
};

}  // namespace stint::detail
