#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <ranges>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/metrics/run_progress.hpp>

namespace report {

using sample = stint::series_sample;

/// A temporary file without a name, for the samples of all of a run's series. The first `append`
/// makes it.
class sample_file {
 public:
  sample_file() = default;
  sample_file(const sample_file&) = delete;
  sample_file& operator=(const sample_file&) = delete;

  ~sample_file() {
    if (file_ >= 0) ::close(file_);
  }

  /// Gives the offset to read them from.
  off_t append(std::span<const sample> samples) {
    if (file_ < 0) create();
    const auto offset = size_;
    for (auto rest = std::as_bytes(samples); !rest.empty();) {
      const auto written = ::pwrite(file_, rest.data(), rest.size(), size_);
      if (written < 0) fail();
      rest = rest.subspan(static_cast<std::size_t>(written));
      size_ += written;
    }
    return offset;
  }

  void read(off_t offset, std::span<sample> into) const {
    if (std::cmp_not_equal(::pread(file_, into.data(), into.size_bytes(), offset),
                           into.size_bytes()))
      fail();
  }

 private:
  void create() {
    std::error_code problem;
    const auto folder = std::filesystem::temp_directory_path(problem);
    if (problem) fail(problem.value());
    std::string path = folder / "stint-samples-XXXXXX";
    file_ = ::mkstemp(path.data());
    if (file_ < 0) fail();
    ::unlink(path.c_str());
  }

  [[noreturn]] static void fail(int cause = errno) {
    throw stint::config_error{
        fmt::format("cannot keep the run's series in a temporary file: {}; set TMPDIR to a "
                    "writable directory with 24 bytes free for each value",
                    std::generic_category().message(cause))};
  }

  int file_ = -1;
  off_t size_ = 0;
};

/// The samples of one series, of which only two blocks are in memory.
class series {
 public:
  explicit series(std::shared_ptr<sample_file> file) : file_{std::move(file)} {}

  std::size_t size() const { return blocks_.size() * block_samples + last_block_.size(); }
  bool empty() const { return last_block_.empty(); }

  /// A view of those from `begin` up to `end`. Neighbours are the quickest to read.
  auto between(std::size_t begin, std::size_t end) const {
    return std::views::iota(begin, end) |
           std::views::transform([this](std::size_t index) { return at(index); });
  }

  auto all() const { return between(0, size()); }

  void push(const sample& next) {
    if (last_block_.size() == block_samples) {
      blocks_.push_back(file_->append(last_block_));
      last_block_.clear();
    }
    last_block_.push_back(next);
  }

  void abandon_after(std::int64_t step) {
    while (!empty() && last_block_.back().step > step) {
      last_block_.pop_back();
      if (!last_block_.empty() || blocks_.empty()) continue;
      last_block_ = block_at(blocks_.back());
      blocks_.pop_back();
    }
  }

 private:
  static constexpr std::size_t block_samples = 256;

  sample at(std::size_t index) const {
    const auto block = index / block_samples;
    return (block < blocks_.size() ? block_at(blocks_[block]) : last_block_)[index % block_samples];
  }

  const std::vector<sample>& block_at(off_t offset) const {
    if (std::exchange(cached_offset_, offset) == offset) return cached_;
    cached_.resize(block_samples);
    file_->read(offset, cached_);
    return cached_;
  }

  std::shared_ptr<sample_file> file_;
  std::vector<off_t> blocks_;
  std::vector<sample> last_block_;  ///< Empty only if the series is.
  mutable std::vector<sample> cached_;
  mutable off_t cached_offset_ = -1;
};

}  // namespace report
