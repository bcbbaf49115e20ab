#pragma once

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <stint/core/error.hpp>
#include <stint/data/detail/megatron_index.hpp>
#include <stint/data/detail/numpy_header.hpp>
#include <stint/data/options.hpp>
#include <stint/store/detail/bytes.hpp>
#include <stint/store/store.hpp>

// Recognises the format of a data set's file from its first bytes. A bad file throws a
// `config_error` whose text is meant to follow the file's name.
namespace stint::detail {

/// The sums of a file's bytes, by their offset modulo 8. A file without a header does not say how
/// wide its tokens are, but a token's high bytes are much smaller than its low ones.
class byte_columns {
 public:
  explicit byte_columns(std::string_view bytes) {
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      sums_.at(i % sums_.size()) += static_cast<unsigned char>(bytes[i]);
    }
  }

  /// Whether the first half of each group of `width` bytes far outweighs the second.
  bool falls_within(std::size_t width) const { return half(width, 0) > 16 * half(width, 1); }
  bool rises_within(std::size_t width) const { return half(width, 1) > 16 * half(width, 0); }

  /// Whether the bytes at even offsets weigh about as much as those at odd ones.
  bool is_level() const { return half(2, 0) < 2 * half(2, 1) && half(2, 1) < 2 * half(2, 0); }

 private:
  std::uint64_t half(std::size_t width, std::size_t which) const {
    std::uint64_t sum = 0;
    for (std::size_t i = 0; i < sums_.size(); ++i) {
      if (i % width / (width / 2) == which) sum += sums_.at(i);
    }
    return sum;
  }

  std::array<std::uint64_t, 8> sums_{};
};

/// What the start of a file holds and what to do about it, unless that is little-endian 16-bit
/// tokens or the file is too short to tell.
inline std::optional<std::string_view> other_than_16_bit_tokens(std::string_view head) {
  if (head.size() < 16) return std::nullopt;
  const byte_columns columns{head};
  if (columns.falls_within(8)) return "64-bit tokens: store them in 16 or 32 bits";
  if (columns.falls_within(4)) return "32-bit tokens: set the format to uint32";
  if (columns.rises_within(8) || columns.rises_within(4)) {
    return "big-endian or floating-point numbers: store little-endian integers";
  }

  if (head.size() < 256) return std::nullopt;
  if (head.find_first_not_of('\0') == std::string_view::npos) {
    return "zeros, as an unfinished copy does";
  }
  if (columns.rises_within(2)) return "big-endian tokens: store little-endian ones";
  // The low bytes of 16-bit tokens take all values. Text and small alphabets leave many out.
  const auto is_control = [](unsigned char byte) { return byte < ' ' && std::isspace(byte) == 0; };
  const auto has_7_bits = [](unsigned char byte) { return byte < 0x80; };
  const bool is_text = 100 * std::ranges::count_if(head, is_control) < std::ssize(head);
  if (columns.is_level() && (is_text || std::ranges::all_of(head, has_7_bits))) {
    return "text or 8-bit tokens: set the format to text";
  }
  return std::nullopt;
}

/// How much of a file is read to open it.
inline constexpr std::size_t head_bytes = 4096;

struct token_file {
  std::string key{};
  std::string_view kind{};
  std::uint64_t first_byte = 0;
  std::size_t token_bytes = 1;
  std::uint64_t tokens = 0;
  std::uint64_t head_hash = 0;
  std::optional<megatron_index> index{};

  std::uint64_t bytes() const { return first_byte + tokens * token_bytes; }
};

/// A file that holds only tokens from `first_byte` on. Checkpoints hold the `kind`, so 16-bit
/// tokens go by nanoGPT's name whoever wrote them.
inline token_file describe_array(std::uint64_t first_byte, std::size_t token_bytes,
                                 std::uint64_t size) {
  constexpr std::array<std::string_view, 4> kinds{"8-bit tokens", "nanoGPT tokens", "32-bit tokens",
                                                  "64-bit tokens"};
  return {{},
          kinds.at(std::size_t(std::countr_zero(token_bytes))),
          first_byte,
          token_bytes,
          (size - first_byte) / token_bytes};
}

struct llmc_layout {
  std::uint32_t magic;
  std::uint32_t version;
  std::size_t token_bytes;
  std::string_view kind;
};

inline constexpr std::size_t llmc_header_bytes = 1024;
inline constexpr std::array<llmc_layout, 2> llmc_layouts{{
    {20240520, 1, 2, "llm.c GPT-2 tokens"},
    {20240801, 7, 4, "llm.c Llama 3 tokens"},
}};

/// The 32-bit word with that index, or 0 past the end.
inline std::uint32_t word_at(std::string_view head, std::size_t index) {
  const field word{4 * index, 4};
  return word.end() <= head.size() ? static_cast<std::uint32_t>(word.number_in(bytes_of(head))) : 0;
}

/// Every file of llm.c, its weights too, starts with a date in 2024 and a small version number.
inline bool is_from_llmc(std::uint32_t magic, std::uint32_t version) {
  return magic / 10000 == 2024 && version < 100;
}

inline token_file describe_llmc(std::string_view head, std::uint64_t size) {
  if (size < llmc_header_bytes) {
    throw config_error{fmt::format("has {} bytes, too few for llm.c's header", size)};
  }
  for (const auto& [magic, version, token_bytes, kind] : llmc_layouts) {
    if (word_at(head, 0) != magic) continue;
    if (word_at(head, 1) != version) {
      throw config_error{fmt::format("has version {}, not {}", word_at(head, 1), version)};
    }
    const std::uint64_t tokens = word_at(head, 2);
    if (const auto expected = llmc_header_bytes + tokens * token_bytes; size != expected) {
      throw config_error{fmt::format("has {} bytes, but the {} tokens that it announces take {}",
                                     size, tokens, expected)};
    }
    return {{}, kind, llmc_header_bytes, token_bytes, tokens};
  }
  throw config_error{
      fmt::format("has the magic number {}, not that of llm.c's token files", word_at(head, 0))};
}

/// Without a header anything could be read as tokens, so what is plainly something else is refused.
inline token_format guess_format(std::string_view key, std::string_view head) {
  if (is_from_llmc(word_at(head, 0), word_at(head, 1))) return token_format::llmc;
  const auto refusal = [](std::string_view what) {
    return config_error{fmt::format("seems to be {} (if it is not, set the format)", what)};
  };
  if (is_from_llmc(__builtin_bswap32(word_at(head, 0)), __builtin_bswap32(word_at(head, 1)))) {
    throw refusal("a big-endian llm.c file");
  }
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> signatures{{
      {"\x1f\x8b\x08", "compressed with gzip"},
      {"\x28\xb5\x2f\xfd", "compressed with zstd"},
      {"PK\x03\x04", "a zip archive"},
      {"MMIDIDX", "Megatron's index, not the .bin that it describes"},
      {"PAR1\x15", "a Parquet table"},
      {"version https://git-lfs", "a Git LFS pointer"},
  }};
  for (const auto& [start, what] : signatures) {
    if (head.starts_with(start)) throw refusal(what);
  }
  if (key.ends_with(".npy")) {
    throw config_error{
        "has no NumPy header, as OLMo's and Dolma's files have none, so it does not say how wide "
        "its tokens are; set the format to uint16 or uint32, as its tokenizer's settings have it"};
  }
  if (key.ends_with(".bin")) {
    const auto other = other_than_16_bit_tokens(head);
    if (!other) return token_format::nanogpt;
    throw config_error{fmt::format(
        "seems to hold {} (if it holds little-endian 16-bit tokens, set the format to nanogpt)",
        *other)};
  }
  if (head.find('\0') != std::string_view::npos) throw refusal("binary or UTF-16, not UTF-8 text");
  return token_format::text;
}

/// `head` is the first `head_bytes` of the file, or all of it.
inline token_file describe_token_file(const std::string& key, std::string_view head,
                                      std::uint64_t size, token_format format,
                                      std::optional<megatron_index> index) {
  if (size == 0) throw config_error{"is empty"};
  const bool is_numpy = head.starts_with(numpy_header::magic);
  if (format == token_format::automatic && !index && !is_numpy) format = guess_format(key, head);
  const auto bad_size = [&](const char* why) {
    return config_error{fmt::format("has {} bytes, {}", size, why)};
  };
  if (format == token_format::llmc && (index || is_numpy))
    throw config_error{
        fmt::format("is {}'s, but the format is llmc", index ? "Megatron" : "NumPy")};
  token_file file;
  if (index) {
    file = describe_array(0, index->token_bytes(), size);
  } else if (is_numpy) {
    const auto header = numpy_header::read(head, size);
    file = describe_array(header.bytes, header.element_bytes, size);
  } else if (format == token_format::llmc) {
    file = describe_llmc(head, size);
  } else if (format == token_format::nanogpt) {
    if (size % 2 != 0) throw bad_size("an odd number for 16-bit tokens");
    file = describe_array(0, 2, size);
  } else if (format == token_format::uint32) {
    if (size % 4 != 0) throw bad_size("no multiple of 4 for 32-bit tokens");
    file = describe_array(0, 4, size);
  } else {
    const std::uint64_t byte_order_mark = head.starts_with("\xef\xbb\xbf") ? 3 : 0;
    file = {{}, "bytes of text", byte_order_mark, 1, size - byte_order_mark};
  }
  const std::size_t stated = format == token_format::uint16 ? 2 : 4;
  if ((format == token_format::uint16 || format == token_format::uint32) &&
      file.token_bytes != stated) {
    throw config_error{fmt::format("says that its tokens have {} bits, but the format has {}",
                                   8 * file.token_bytes, 8 * stated)};
  }
  file.index = std::move(index);
  file.key = key;
  file.head_hash = XXH3_64bits_withSeed(head.data(), head.size(), size);
  return file;
}

}  // namespace stint::detail
