#pragma once

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/core/time.hpp>
#include <stint/health/detail/monitor/xids.hpp>

namespace stint::detail {

/// Reads the kernel's messages, for the monitor and the `kernel_log` check: from `/dev/kmsg`, or
/// from a file in any of their formats. It never blocks.
class kernel_log {
 public:
  explicit kernel_log(std::string path) : path_{std::move(path)} { open(); }

  /// Why it cannot be read, if it cannot.
  const std::string& problem() const { return problem_; }

  void skip_to_end() const { ::lseek(file_.get(), 0, SEEK_END); }

  /// The lines completed since the last call. It follows a file that is rotated.
  std::vector<std::string> new_lines() {
    std::vector<std::string> lines;
    read_into(lines);
    struct stat now{};
    if (::stat(path_.c_str(), &now) == 0 && S_ISREG(now.st_mode) &&
        (now.st_ino != opened_.st_ino || now.st_size < ::lseek(file_.get(), 0, SEEK_CUR))) {
      open();
      read_into(lines);
    }
    return lines;
  }

  /// The device's records begin `priority,sequence,microseconds,`. A file is taken whole.
  std::vector<std::string> recent_lines(seconds age) {
    auto lines = new_lines();
    lines.push_back(partial_);
    if (!S_ISCHR(opened_.st_mode)) return lines;
    const auto oldest = seconds{clock::now().time_since_epoch()} - age;
    std::erase_if(lines, [&](const std::string& line) {
      const auto stamp = line.find(',', line.find(',') + 1) + 1;
      return std::strtod(line.c_str() + stamp, nullptr) / 1e6 < oldest.count();
    });
    return lines;
  }

 private:
  static constexpr std::size_t longest_line = 8192;

  void open() {
    file_ = unique_fd{::open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)};
    problem_ = file_ ? "" : "cannot read " + path_ + ": " + errno_text();
    ::fstat(file_.get(), &opened_);
    if (S_ISDIR(opened_.st_mode)) problem_ = path_ + " is a folder";
    partial_.clear();
  }

  void read_into(std::vector<std::string>& lines) {
    std::array<char, longest_line> some{};
    for (int reads = 0; reads < 100'000; ++reads) {
      const auto got = ::read(file_.get(), some.data(), some.size());
      if (got < 0 && errno == EPIPE) continue;  // Records were overwritten meanwhile.
      if (got <= 0) return;
      for (const char letter : std::span{some.data(), static_cast<std::size_t>(got)}) {
        if (letter == '\n' || letter == '\r') {
          lines.push_back(std::exchange(partial_, {}));
        } else if (letter != '\0' && partial_.size() < longest_line) {
          partial_ += letter;
        }
      }
    }
  }

  std::string path_;
  unique_fd file_;
  struct stat opened_{};
  std::string problem_;
  std::string partial_;
};

/// Which messages concern a process. The default is all of them.
struct log_filter {
  std::string gpu{};  ///< The PCI address of the only GPU whose Xids count.
  bool includes_host = true;
};

/// Gives one finding for each kind of message, however often the message comes.
inline std::vector<finding> findings_in_kernel_log(const std::vector<std::string>& lines,
                                                   const log_filter& filter) {
  constexpr std::array others{std::pair{"SXid (", "nvswitch"},
                              std::pair{"PCIe Bus Error", "pcie"},
                              std::pair{"[Hardware Error]", "host_hardware"},
                              std::pair{" CE memory", "host_hardware"},
                              std::pair{" UE memory", "host_hardware"},
                              std::pair{"Out of memory: Kill", "out_of_memory"},
                              std::pair{"cgroup out of memory: Kill", "out_of_memory"}};
  std::map<std::tuple<std::string, int, remedy>, std::pair<xid, int>> xids;
  std::map<std::string, std::pair<std::string, int>> messages;
  std::string last_gpu;
  for (const auto& line : lines) {
    auto report = xid::in_line(line);
    last_gpu = xid::gpu_in(line).value_or(last_gpu);
    // The driver also tells of Xid 79's cause in words alone, which can take three lines.
    if (!report && contains(line, "NVRM: ") && contains(line, "fallen off the bus"))
      report = xid{79, last_gpu, "GPU has fallen off the bus"};
    if (report) {
      if (filter.gpu.empty() ? !filter.includes_host : !filter.gpu.starts_with(report->gpu))
        continue;
      const std::tuple kind{report->gpu, report->code, report->classify().first};
      ++xids.try_emplace(kind, *report, 0).first->second.second;
    }
    for (const auto& [words, check] : others) {
      const auto start = filter.includes_host ? line.find(words) : std::string::npos;
      if (start == std::string::npos) continue;
      ++messages.try_emplace(check, line.substr(start), 0).first->second.second;
    }
  }
  std::vector<finding> found;
  found.reserve(xids.size() + messages.size());
  for (const auto& [kind, seen] : xids) found.push_back(seen.first.as_finding(seen.second));
  for (const auto& [check, seen] : messages) {
    found.push_back({check, fmt::format("x{}: {:.160}", seen.second, seen.first)});
  }
  std::ranges::sort(found, [](const finding& a, const finding& b) {
    return std::tie(b.advice, a.evidence) < std::tie(a.advice, b.evidence);
  });
  return found;
}

}  // namespace stint::detail
