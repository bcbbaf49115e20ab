#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/store/detail/bytes.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// The `.idx` beside one of Megatron's `.bin` files. After its header come each document's length
/// in tokens, then each one's offset in bytes, and then lists that stint does not need. It is read
/// in ranges, since it can have gigabytes.
class megatron_index {
 public:
  /// Nothing if there is no such file, or if it `may_be_foreign` and is. It throws `config_error`
  /// unless the index describes a file of `data_bytes`, with a text that is meant to follow that
  /// file's name.
  static std::optional<megatron_index> open(const any_store& from, const std::string& key,
                                            std::uint64_t data_bytes, bool may_be_foreign) {
    std::array<std::byte, groups.end()> header{};
    const auto got = from.read(key, 0, header);
    if (!got) return std::nullopt;
    const auto refusal = [&](const std::string& why) {
      return config_error{fmt::format("has an index, {}, that {}", key, why)};
    };
    if (magic.text_in(header) != std::string_view{"MMIDIDX\0\0", 9}) {
      if (may_be_foreign) return std::nullopt;
      throw refusal("is not Megatron's (if it does not belong to the file, set the format)");
    }
    if (*got < header.size()) throw refusal(fmt::format("is cut short, at {} bytes", *got));
    if (version.number_in(header) != 1)
      throw refusal(fmt::format("has version {}, not 1", version.number_in(header)));

    megatron_index index;
    index.key_ = key;
    index.token_bytes_ = bytes_of_type(type.number_in(header));
    index.documents_ = documents.number_in(header);
    index.data_bytes_ = data_bytes;
    if (index.token_bytes_ == 0)
      throw refusal(fmt::format("gives the type {}, which is no integer", type.number_in(header)));
    const auto size = from.size(key).value_or(0);
    const auto others = groups.number_in(header);
    if (index.documents_ == 0 || index.documents_ > size || others > size ||
        size < index.offset_of(index.documents_ + others)) {
      throw refusal(fmt::format("is empty or cut short, at {} bytes", size));
    }
    const auto last = index.documents_ - 1;
    const auto length = index.read<std::uint32_t>(from, groups.end() + 4 * last, 1)[0];
    const auto end = index.offsets(from, last, 1)[0] + std::uint64_t{length} * index.token_bytes_;
    if (end != data_bytes)
      throw refusal(fmt::format("describes {} bytes, but the file has {}", end, data_bytes));
    return index;
  }

  std::size_t token_bytes() const { return token_bytes_; }

  /// The tokens in (first, end) at which a document begins, less `first`.
  std::vector<std::int32_t> starts_within(const any_store& from, std::uint64_t first,
                                          std::uint64_t end) const {
    std::vector<std::int32_t> starts;
    for (auto [at, block] = block_at(from, first * token_bytes_);;) {
      for (const auto offset : block) {
        const auto token = offset / token_bytes_;
        if (token >= end) return starts;
        const auto start = static_cast<std::int32_t>(token - first);
        if (token > first && (starts.empty() || start > starts.back())) starts.push_back(start);
      }
      at += block.size();
      if (at == documents_) return starts;
      block = offsets(from, at, std::min(block_size, documents_ - at));
    }
  }

 private:
  static constexpr field magic{0, 9};
  static constexpr field version{9, 8};
  static constexpr field type{17, 1};
  static constexpr field documents{18, 8};  // Megatron's name for them is sequences.
  static constexpr field groups{26, 8};
  static constexpr std::uint64_t block_size = 2048;

  /// 0 for what is not a type of integers.
  static std::size_t bytes_of_type(std::uint64_t code) {
    constexpr std::array<std::size_t, 9> bytes{0, 1, 1, 2, 4, 8, 0, 0, 2};
    return code < bytes.size() ? bytes.at(code) : 0;
  }

  std::uint64_t offset_of(std::uint64_t document) const {
    return groups.end() + 4 * documents_ + 8 * document;
  }

  template <class Number>
  std::vector<Number> read(const any_store& from, std::uint64_t at, std::uint64_t count) const {
    std::vector<Number> numbers(count);
    const auto bytes = std::as_writable_bytes(std::span{numbers});
    if (from.read(key_, at, bytes) == bytes.size()) return numbers;
    throw damage_error{"the index " + from.locate(key_) +
                       " has shrunk or gone since it was opened"};
  }

  std::vector<std::uint64_t> offsets(const any_store& from, std::uint64_t first,
                                     std::uint64_t count) const {
    return read<std::uint64_t>(from, offset_of(first), count);
  }

  /// Offsets that reach to the first one beyond that byte, and the number of the first. Guessing by
  /// proportion takes two or three reads. Every third guess halves, in case the lengths are skewed.
  std::pair<std::uint64_t, std::vector<std::uint64_t>> block_at(const any_store& from,
                                                                std::uint64_t byte) const {
    std::uint64_t low = 0;
    std::uint64_t high = documents_;
    std::uint64_t low_byte = 0;
    std::uint64_t high_byte = data_bytes_;
    for (int guesses = 1;; ++guesses) {
      const double part =
          guesses % 3 == 0 ? 0.5 : double(byte - low_byte) / double(high_byte - low_byte);
      const auto count = std::min(block_size, high - low);
      const auto centre = low + static_cast<std::uint64_t>(part * double(high - low));
      const auto at = std::clamp(centre - std::min(centre, count / 2), low, high - count);
      auto block = offsets(from, at, count);
      if (block.front() > byte && at > low) {
        high = at;
        high_byte = block.front();
      } else if (block.back() <= byte && at + count < high) {
        low = at + count;
        low_byte = block.back();
      } else {
        return {at, std::move(block)};
      }
    }
  }

  std::string key_;
  std::size_t token_bytes_ = 0;
  std::uint64_t documents_ = 0;
  std::uint64_t data_bytes_ = 0;
};

}  // namespace stint::detail
