#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <cstdint>
#include <list>
#include <string>

#include <stint/core/error.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// Writes a log to a store that cannot append, such as S3. The last page is uploaded again as it
/// grows and a full page never is, so the bytes uploaded are linear in the length of the log.
class event_pages {
 public:
  static constexpr std::size_t page_bytes = 256 << 10;

  /// Adds to the pages `STEM.NUMBER.jsonl`. What the store does not take goes with the next call.
  void add(const any_store& run, const std::string& stem, const std::string& lines) {
    if (stem != stem_ || pages_.back().lines.size() >= page_bytes) {
      if (is_stored_) pages_.clear();
      if (pages_.size() == most_pages_held) pages_.pop_front();
      pages_.push_back({fmt::format("{}.{:06}.jsonl", stem, begun_++), {}});
      stem_ = stem;
    }
    pages_.back().lines += lines;
    is_stored_ = upload(run);
  }

 private:
  static constexpr std::size_t most_pages_held = 16;

  struct page {
    std::string key;
    std::string lines;
  };

  bool upload(const any_store& run) try {
    for (;; pages_.pop_front()) {
      run.replace(pages_.front().key, bytes_of(pages_.front().lines));
      if (pages_.size() == 1) return true;
    }
  } catch (const error&) {
    return false;
  }

  std::list<page> pages_;
  std::string stem_;
  std::int64_t begun_ = 0;
  bool is_stored_ = true;
};

}  // namespace stint::detail
