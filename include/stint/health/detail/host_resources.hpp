#pragma once

#include <fmt/core.h>
#include <sys/statvfs.h>

#include <cstdlib>
#include <fstream>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/health/finding.hpp>

namespace stint::detail {

/// Says when the host's memory or a disk is nearly full, and again only after it has had room.
class resource_watch {
 public:
  explicit resource_watch(std::vector<std::string> folders, std::string meminfo = "/proc/meminfo")
      : folders_{std::move(folders)}, meminfo_{std::move(meminfo)} {}

  std::vector<finding> news() {
    std::vector<finding> found;
    const auto look = [&](const char* check, const std::string& what, double free, double total) {
      if (free > 2 * least_share * total) scarce_.erase(what);
      if (free >= least_share * total || !scarce_.insert(what).second) return;
      found.push_back({check, fmt::format("{} has {:.0f} of {:.0f} MiB left", what,
                                          free / (1 << 20), total / (1 << 20))});
    };
    look("host_memory", "the host's memory", bytes_of("MemAvailable:"), bytes_of("MemTotal:"));
    for (const auto& folder : folders_) {
      struct statvfs disk{};
      if (::statvfs(folder.c_str(), &disk) != 0) continue;
      const auto block = static_cast<double>(disk.f_frsize);
      look("disk", folder, block * double(disk.f_bavail), block * double(disk.f_blocks));
    }
    return found;
  }

 private:
  static constexpr double least_share = 0.02;

  double bytes_of(const std::string& field) const {
    std::ifstream file{meminfo_};
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(field)) return 1024 * std::strtod(line.c_str() + field.size(), nullptr);
    }
    return 0;
  }

  std::vector<std::string> folders_;
  std::string meminfo_;
  std::set<std::string> scarce_;
};

}  // namespace stint::detail
