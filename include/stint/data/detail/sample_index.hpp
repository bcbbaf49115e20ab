#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include <stint/data/detail/token_file.hpp>
#include <stint/store/detail/bytes.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// A range of bytes in one of a data set's files.
struct excerpt {
  std::size_t file = 0;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// Maps a data set's sample numbers to ranges in its files, and reads them. Any thread may call.
class sample_index {
 public:
  sample_index(any_store from, std::vector<token_file> files, const dataset_options& options)
      : store_{std::move(from)},
        files_{std::move(files)},
        context_{static_cast<std::uint64_t>(options.context)},
        stride_{static_cast<std::uint64_t>(options.stride)},
        vocabulary_{static_cast<std::uint32_t>(options.vocabulary)},
        marks_{options.documents},
        mark_{options.document_token} {
    for (const auto& file : files_) {
      const auto windows = file.tokens > context_ ? (file.tokens - context_ - 1) / stride_ + 1 : 0;
      first_samples_.push_back(samples() + windows);
    }
    if (samples() > 0) return;
    const auto& longest = *std::ranges::max_element(files_, {}, &token_file::tokens);
    throw config_error{
        fmt::format("the {}data file {} has {} tokens, but a context of {} needs at least {}",
                    files_.size() > 1 ? "longest " : "", store_.locate(longest.key), longest.tokens,
                    context_, context_ + 1)};
  }

  std::uint64_t samples() const { return first_samples_.back(); }
  std::uint64_t first_sample_of(std::size_t file) const { return first_samples_[file]; }
  bool marks_documents() const { return marks_ != document_marks::none; }
  std::int64_t context() const { return static_cast<std::int64_t>(context_); }

  std::string identity() const {
    std::uint64_t tokens = 0;
    std::uint64_t hash = 0;
    for (const auto& file : files_) {
      tokens += file.tokens;
      hash = XXH3_64bits_withSeed(&file.head_hash, sizeof file.head_hash, hash);
    }
    return fmt::format("{} {} with hash {:016x}, context {}, stride {}", tokens, files_[0].kind,
                       hash, context_, stride_);
  }

  /// The parts of a data set that are hashed to notice a change beyond the files' heads: all of a
  /// small data set. In a large one they are spread evenly, and one is at the end of every file,
  /// where an unfinished copy differs. Checkpoints hold the hash, so this choice is part of their
  /// format.
  std::vector<excerpt> choose_excerpts() const {
    constexpr std::uint64_t count = 256;
    constexpr std::uint64_t longest = std::uint64_t{256} << 10U;
    std::uint64_t total = 0;
    for (const auto& file : files_) total += file.bytes();
    const auto spacing = std::max(total / count, longest);
    const auto length =
        total <= count * longest
            ? longest
            : std::clamp<std::uint64_t>(count * longest / files_.size(), head_bytes, longest);
    std::vector<excerpt> excerpts;
    for (std::size_t file = 0; file < files_.size(); ++file) {
      for (auto end = files_[file].bytes(); end > head_bytes; end -= std::min(end, spacing)) {
        const auto bytes = std::min(end - head_bytes, length);
        excerpts.push_back({file, end - bytes, bytes});
      }
    }
    return excerpts;
  }

  std::string path_of(std::uint64_t sample) const {
    return store_.locate(files_[file_of(sample)].key);
  }

  std::string path_of(const excerpt& part) const { return store_.locate(files_[part.file].key); }

  std::vector<std::byte> read(const excerpt& part) const {
    std::vector<std::byte> bytes(part.bytes);
    const auto got = store_.read(files_[part.file].key, part.offset, bytes);
    if (got == bytes.size()) return bytes;
    throw damage_error{fmt::format("the data file {} has {} since it was opened", path_of(part),
                                   got ? "shrunk" : "been removed")};
  }

  /// Reads one sample with one request to the store, and writes `context` tokens to each row.
  /// Returns where further documents begin among the inputs.
  std::vector<std::int32_t> read(std::uint64_t sample, std::int32_t* inputs,
                                 std::int32_t* targets) const {
    const auto index = file_of(sample);
    const auto& file = files_[index];
    const auto width = file.token_bytes;
    const auto first = (sample - first_samples_[index]) * stride_;
    const auto bytes = read({index, file.first_byte + first * width, (context_ + 1) * width});
    const auto token_at = [&](std::uint64_t i) { return field{i * width, width}.number_in(bytes); };
    const auto largest = widen(&bytes[width], width, targets);
    if (std::max(largest, token_at(0)) >= vocabulary_) {
      std::uint64_t i = 0;
      while (token_at(i) < vocabulary_) ++i;
      throw damage_error{
          fmt::format("token {} of the data file {} is {}, but the vocabulary has only {}",
                      first + i, path_of(sample), token_at(i), vocabulary_)};
    }
    inputs[0] = static_cast<std::int32_t>(token_at(0));
    std::copy_n(targets, context_ - 1, inputs + 1);
    if (marks_ == document_marks::index)
      return file.index->starts_within(store_, first, first + context_);
    return marks_documents() ? starts_by_token(inputs) : std::vector<std::int32_t>{};
  }

 private:
  /// Copies `context` tokens of that many bytes each, and returns the largest.
  std::uint64_t widen(const std::byte* from, std::size_t width, std::int32_t* to) const {
    const auto copy = [from, to, count = context_]<class Token>(Token largest) -> std::uint64_t {
      for (std::uint64_t i = 0; i < count; ++i) {
        Token token = 0;
        std::memcpy(&token, from + i * sizeof token, sizeof token);
        largest = std::max(largest, token);
        to[i] = static_cast<std::int32_t>(token);
      }
      return largest;
    };
    if (width == 1) return copy(std::uint8_t{});
    if (width == 2) return copy(std::uint16_t{});
    return width == 4 ? copy(std::uint32_t{}) : copy(std::uint64_t{});
  }

  std::vector<std::int32_t> starts_by_token(const std::int32_t* inputs) const {
    const auto* marks = marks_ == document_marks::end_token ? inputs : inputs + 1;
    std::vector<std::int32_t> starts;
    for (std::uint64_t i = 1; i < context_; ++i) {
      if (marks[i - 1] == mark_) starts.push_back(static_cast<std::int32_t>(i));
    }
    return starts;
  }

  std::size_t file_of(std::uint64_t sample) const {
    const auto after = std::ranges::upper_bound(first_samples_, sample);
    return static_cast<std::size_t>(after - first_samples_.begin()) - 1;
  }

  any_store store_;
  std::vector<token_file> files_;
  std::uint64_t context_;
  std::uint64_t stride_;
  std::uint32_t vocabulary_;
  document_marks marks_;
  std::int32_t mark_;
  std::vector<std::uint64_t> first_samples_{0};  ///< Of each file, and then the total.
};

}  // namespace stint::detail
