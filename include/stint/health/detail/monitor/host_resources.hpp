#pragma once

#include <fmt/core.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/numa.hpp>
#include <stint/health/finding.hpp>

namespace stint::detail {

/// Reports to the monitor when the host's memory or a disk is nearly full, and again only after
/// there has been room.
class resource_watch {
 public:
  explicit resource_watch(std::vector<std::string> folders, std::string meminfo = "/proc/meminfo",
                          std::string nodes = node_sysfs)
      : folders_{std::move(folders)}, meminfo_{std::move(meminfo)}, nodes_{std::move(nodes)} {}

  std::vector<finding> poll() {
    std::vector<finding> found;
    const auto report = [&](const char* check, const std::string& what, double free, double total) {
      if (free > 2 * least_share * total) reported_.erase(what);
      if (free >= least_share * total || !reported_.insert(what).second) return;
      found.push_back({check, fmt::format("{} has {:.0f} of {:.0f} MiB left", what,
                                          free / (1 << 20), total / (1 << 20))});
    };
    const auto [available, installed] = host_memory();
    report("host_memory", "the host's memory", available, installed);
    for (const auto& folder : folders_) {
      struct statvfs disk{};
      if (::statvfs(folder.c_str(), &disk) != 0) continue;
      const auto block = static_cast<double>(disk.f_frsize);
      report("disk", folder, block * double(disk.f_bavail), block * double(disk.f_blocks));
    }
    return found;
  }

 private:
  static constexpr double least_share = 0.02;

  /// The available and the total bytes. The kernel's figures include the GPUs' memory on Grace.
  std::pair<double, double> host_memory() const {
    double available = bytes_of(meminfo_, "MemAvailable:");
    double total = bytes_of(meminfo_, "MemTotal:");
    for (const int node : nodes_without_cpus(nodes_)) {
      const auto path = fmt::format("{}/node{}/meminfo", nodes_, node);
      total -= bytes_of(path, "MemTotal:");
      for (const char* field : {"MemFree:", "Active(file):", "Inactive(file):"})
        available -= bytes_of(path, field);
    }
    return {std::max(available, 0.0), total};
  }

  static double bytes_of(const std::string& path, const std::string& field) {
    std::ifstream file{path};
    for (std::string line; std::getline(file, line);) {
      const auto start = line.find(field);
      if (start != std::string::npos)
        return 1024 * std::strtod(line.c_str() + start + field.size(), nullptr);
    }
    return 0;
  }

  std::vector<std::string> folders_;
  std::string meminfo_;
  std::string nodes_;
  std::set<std::string> reported_;
};

}  // namespace stint::detail
