#pragma once

#include <cstring>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/source.hpp>

namespace stint::detail {

/// Presents sources of F32, F16 or BF16 as another of those types, for `load_pretrained`. One
/// thread reads at a time.
class converter final : public piece_reader {
 public:
  static bool handles(dtype type) {
    return type == dtype::f32 || type == dtype::f16 || type == dtype::bf16;
  }

  /// The converted source, which is valid as long as this converter and `original` are.
  source as(dtype type, const source& original) {
    const auto& stored = *original.set;
    if (stored.group->type == type) return original;
    auto& made = converted_[{&stored, type}];
    if (!made.set) {
      made.group = {type, stored.group->shape};
      made.set = source_set{&made.group, stored.region, originals_.size(), this};
      originals_.push_back(&stored);
    }
    return {&*made.set, original.position};
  }

  void read(std::span<const chunk_id> chunks, std::span<std::byte> into) override {
    for (const auto& each : chunks) {
      const source original{originals_[each.set->id], each.position};
      const auto from = original.set->group->type;
      const auto to = each.set->group->type;
      const auto* stored = load(original, each.number * (chunk_bytes / size_of(to)) * size_of(from),
                                each.bytes() / size_of(to) * size_of(from));
      with_element(from, [&](auto old_type) {
        with_element(to, [&](auto new_type) {
          convert(old_type, stored, new_type, into.first(each.bytes()));
        });
      });
      into = into.subspan(each.bytes());
    }
  }

 private:
  struct converted_set {
    tensor_group group;
    std::optional<source_set> set{};
  };

  /// Reads stored bytes: up to two chunks, or half of one, whose other half is kept for the next
  /// call.
  const std::byte* load(const source& from, std::size_t offset, std::size_t bytes) {
    const chunk_id first{from, offset / chunk_bytes};
    if (loaded_ != first) {
      loaded_ = {};
      stored_.resize(2 * chunk_bytes);
      for (auto chunk = first; chunk.number < chunks_in(offset + bytes); ++chunk.number) {
        from.set->reader->read(
            {&chunk, 1}, {&stored_[(chunk.number - first.number) * chunk_bytes], chunk.bytes()});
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

  std::map<std::pair<const source_set*, dtype>, converted_set> converted_;
  std::vector<const source_set*> originals_;  ///< By the id of the converted set.
  chunk_id loaded_;
  std::vector<std::byte> stored_;
};

}  // namespace stint::detail
