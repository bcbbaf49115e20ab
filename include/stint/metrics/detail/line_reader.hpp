#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

#include <stint/core/error.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// The store that holds a log, and a way to end a long reading of it.
struct log_source {
  any_store run;
  std::stop_token stop{};
};

/// Reads the lines in a range of one of the log's files, a chunk at a time.
class line_reader {
 public:
  line_reader(const log_source& source, const std::string& name, std::uint64_t begin,
              std::uint64_t end = UINT64_MAX)
      : source_{&source}, key_{"events/" + name}, fetched_{begin}, end_{end} {}

  /// For lines that are in memory already.
  explicit line_reader(std::string text)
      : buffer_{std::move(text)}, fetched_{buffer_.size()}, end_{fetched_} {}

  /// Gets the next chunk from the store. False at the end.
  bool fetch() {
    if (fetched_ == end_) return false;
    if (source_->stop.stop_requested()) throw error{"the reading of the event log was stopped"};
    const auto wanted = std::min(chunk_bytes, end_ - fetched_);
    // NOLINTNEXTLINE(modernize-avoid-c-arrays): most files are too small to be worth zeroing it.
    const auto chunk = std::make_unique_for_overwrite<char[]>(wanted);
    const auto into = std::as_writable_bytes(std::span{chunk.get(), wanted});
    const auto got = source_->run.read(key_, fetched_, into).value_or(0);
    buffer_.erase(0, std::exchange(taken_, 0)).append(chunk.get(), got);
    fetched_ += got;
    if (got < wanted) end_ = fetched_;
    return got > 0;
  }

  /// False if there is none.
  bool skip_byte() {
    if (taken_ == buffer_.size() && !fetch()) return false;
    ++taken_;
    return true;
  }

  /// The next line with its newline, if it has one. It is valid until the next call.
  std::optional<std::string_view> next() {
    auto newline = buffer_.find('\n', taken_);
    while (newline == std::string::npos) {
      const auto searched = buffer_.size() - taken_;
      if (!fetch()) break;
      newline = buffer_.find('\n', searched);
    }
    const auto end = newline == std::string::npos ? buffer_.size() : newline + 1;
    const auto begin = std::exchange(taken_, end);
    if (begin == end) return std::nullopt;
    return std::string_view{buffer_}.substr(begin, end - begin);
  }

  /// Where in the file the next line begins.
  std::uint64_t offset() const { return fetched_ - (buffer_.size() - taken_); }

 private:
  static constexpr std::uint64_t chunk_bytes = 1 << 20;

  const log_source* source_ = nullptr;
  std::string key_;
  std::string buffer_;
  std::size_t taken_ = 0;
  std::uint64_t fetched_;
  std::uint64_t end_;
};

}  // namespace stint::detail
