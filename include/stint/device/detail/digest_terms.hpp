#pragma once

#include <cstddef>
#include <cstdint>

#include <stint/core/config.hpp>
#include <stint/core/detail/block.hpp>
#include <stint/core/error.hpp>

namespace stint::detail {

/// A bijection in which every input bit affects every output bit: SplitMix64's finaliser.
STINT_HOST_DEVICE constexpr std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111eb;
  return x ^ (x >> 31U);
}

/// The hashes of a block's elements, whose sum is the block's digest. The CPU loop and the CUDA
/// kernel both use it, so it is copied as a kernel's argument.
class digest_terms {
 public:
  digest_terms(const piece& part, const void* data)
      : data_{data},
        width_{size_of(part.type)},
        count_{part.bytes() / width_},
        first_{static_cast<std::uint64_t>(part.type)} {
    for (const char letter : part.name) first_ = scramble(first_ + std::uint8_t(letter));
    std::uint64_t stride = 1;
    for (auto d = part.shape.size(); d-- > 0; stride *= static_cast<std::uint64_t>(part.shape[d])) {
      first_ += stride * static_cast<std::uint64_t>(part.region.offsets[d]);
      const auto extent = static_cast<std::uint64_t>(part.region.extents[d]);
      if (auto& last = axes_[outermost_]; last.extent * last.stride == stride) {
        last.extent *= extent;
      } else if (++outermost_ < most_axes) {
        axes_[outermost_] = {extent, stride};
      } else {
        throw config_error{"'" + part.name + "' is cut along too many dimensions for a digest"};
      }
    }
  }

  STINT_HOST_DEVICE std::size_t count() const { return count_; }

  STINT_HOST_DEVICE std::uint64_t operator()(std::size_t index) const {
    auto position = first_;
    auto rest = index;
    for (int d = 0; d < outermost_; rest /= axes_[d++].extent) {
      position += rest % axes_[d].extent * axes_[d].stride;
    }
    position += rest * axes_[outermost_].stride;
    return scramble(scramble(position) + bits_at(index));
  }

 private:
  static constexpr int most_axes = 6;

  struct run {
    std::uint64_t extent = 1;
    std::uint64_t stride = 1;
  };

  template <class Word>
  STINT_HOST_DEVICE std::uint64_t word_at(std::size_t index) const {
    Word word = 0;
    const void* aligned = __builtin_assume_aligned(data_, sizeof word);
    __builtin_memcpy(&word, static_cast<const Word*>(aligned) + index, sizeof word);
    return word;
  }

  STINT_HOST_DEVICE std::uint64_t bits_at(std::size_t index) const {
    if (width_ == 1) return word_at<std::uint8_t>(index);
    if (width_ == 2) return word_at<std::uint16_t>(index);
    return width_ == 4 ? word_at<std::uint32_t>(index) : word_at<std::uint64_t>(index);
  }

  const void* data_;
  std::size_t width_;
  std::size_t count_;
  std::uint64_t first_;  ///< The name's hash plus the position of the block's first element.
  run axes_[most_axes];  // NOLINT(modernize-avoid-c-arrays): a kernel cannot index std::array.
  int outermost_ = 0;
};

inline std::uint64_t sum_on_host(const digest_terms& terms) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < terms.count(); ++i) sum += terms(i);
  return sum;
}

}  // namespace stint::detail
