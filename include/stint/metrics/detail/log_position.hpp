#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/metrics/detail/log_index.hpp>
#include <stint/store/detail/in_parallel.hpp>
#include <stint/store/open.hpp>

namespace stint::detail {

/// How far each file of a log has been read, and which files can no longer grow.
class log_position {
 public:
  /// Gives the index all that the log has gained. False if the log has lost some of what was read.
  bool advance(const log_source& source, log_index& index) {
    auto names = source.run.list("events");
    std::erase_if(names, [](const std::string& each) { return !each.ends_with(".jsonl"); });
    for (const auto& name : names) {
      if (!std::ranges::binary_search(closed_, name)) open_.try_emplace(name);
    }
    if (closed_.size() + open_.size() != names.size()) return false;
    std::vector<named_file*> batch;
    for (auto& each : open_) {
      batch.push_back(&each);
      if (batch.size() == batch_files && !scan(source, std::exchange(batch, {}), index))
        return false;
    }
    return scan(source, batch, index);
  }

  /// Stops looking at the pages that their writers have left, or would leave after such a silence.
  /// `since_last` has passed between the last two calls of `advance`.
  void close_finished_pages(seconds since_last) {
    std::map<std::string_view, named_file*> last_pages;
    std::vector<std::string> finished;
    for (auto& page : open_) {
      const auto writer = writer_of(page.first);
      if (writer.empty()) continue;
      if (const auto* earlier = std::exchange(last_pages[writer], &page)) {
        page.second.has_steps = page.second.has_steps || earlier->second.has_steps;
        finished.push_back(earlier->first);
      }
    }
    for (const auto& [writer, page] : last_pages) {
      auto& file = page->second;
      file.silent_seconds = file.has_grown ? 0 : file.silent_seconds + since_last.count();
      if (seconds{file.silent_seconds} >= 2 * longest_silence(file.has_steps))
        finished.push_back(page->first);
    }
    for (const auto& name : finished) open_.erase(name);
    closed_.insert(closed_.end(), finished.begin(), finished.end());
    std::ranges::sort(closed_);
  }

  template <class Io>
  friend void fields(Io io, log_position& self) {
    io("open", self.open_);
    io("closed", self.closed_);
  }

 private:
  static constexpr std::size_t batch_files = 32;

  struct open_file {
    std::uint64_t offset = 0;  ///< Of the first line that has not been read whole.
    std::uint64_t size = 0;
    double silent_seconds = 0;
    bool has_steps = false;  ///< Here, or in its writer's earlier pages.
    bool has_grown = false;

    template <class Io>
    friend void fields(Io io, open_file& self) {
      io("offset", self.offset);
      io("size", self.size);
      io("silent_seconds", self.silent_seconds);
      io("has_steps", self.has_steps);
    }
  };

  using named_file = std::pair<const std::string, open_file>;

  static bool scan(const log_source& source, const std::vector<named_file*>& files,
                   log_index& index) {
    std::vector<line_reader> readers;
    readers.reserve(files.size());
    for (const auto* each : files) {
      // From the last byte that was read before, which shows that the file still has it.
      readers.emplace_back(source, each->first,
                           std::max<std::uint64_t>(each->second.offset, 1) - 1);
    }
    if (!files.empty() && !scheme_of(source.run.locate("")).empty())
      in_parallel(files.size(), batch_files / 2, [&](std::size_t i) { readers[i].fetch(); });
    for (std::size_t i = 0; i < files.size(); ++i) {
      auto& [name, file] = *files[i];
      auto lines = std::move(readers[i]);
      if (file.offset > 0 && !lines.skip_byte()) return false;
      const auto found = index.scan(name, lines);
      file.offset = found.end;
      file.has_grown = std::exchange(file.size, lines.offset()) != lines.offset();
      file.has_steps = file.has_steps || found.has_steps;
    }
    return true;
  }

  std::map<std::string, open_file> open_;
  std::vector<std::string> closed_;  ///< Sorted.
};

}  // namespace stint::detail
