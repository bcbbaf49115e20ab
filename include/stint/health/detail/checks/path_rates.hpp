#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace stint::detail {

/// A measurement of the network between two ends, which are ranks or hosts.
struct measured_path {
  int low = 0;
  int high = 0;
  int distance = 0;  ///< Paths with the same one should be equally fast. 0 is within a host.
  double rate = 0;   ///< Bytes a second.
  std::string failure{};

  int other_end(int end) const { return low + high - end; }
};

/// Says which of some measured paths are bad, and whether one end is to blame for them. A path is
/// bad if it has failed, or is `factor` times slower than is usual at its distance.
class path_rates {
 public:
  path_rates(const std::vector<measured_path>& paths, double factor) : factor_{factor} {
    std::map<int, std::vector<double>> rates;
    for (const auto& each : paths) rates[each.distance].push_back(each.rate);
    for (auto& [distance, all] : rates) {
      std::ranges::sort(all);
      usual_[distance] = all[all.size() * 3 / 4];
    }
    for (const auto& each : paths) {
      if (each.distance == 0) continue;
      is_any_good_ = is_any_good_ || !is_bad(each);
      for (const int end : {each.low, each.high}) ++(is_bad(each) ? bad_ : good_)[end];
    }
  }

  /// The upper quartile of the paths that are as long.
  double usual_rate(const measured_path& path) const { return usual_.at(path.distance); }

  bool is_bad(const measured_path& path) const {
    return !path.failure.empty() || path.rate < usual_rate(path) / factor_;
  }

  // The rest count only paths between hosts.

  bool is_any_good() const { return is_any_good_; }
  int bad_paths_of(int end) const { return bad_.contains(end) ? bad_.at(end) : 0; }

  /// Whether it has several paths and all are bad, while some other path is not.
  bool is_at_fault(int end) const {
    return bad_paths_of(end) >= 2 && !good_.contains(end) && is_any_good_;
  }

 private:
  double factor_;
  std::map<int, double> usual_;  ///< By distance.
  std::map<int, int> bad_;       ///< How many paths, by end.
  std::map<int, int> good_;
  bool is_any_good_ = false;
};

inline std::string rate_text(double bytes_per_second) {
  if (bytes_per_second < 1e7) return std::to_string(int(bytes_per_second / 1e3)) + " kB/s";
  return std::to_string(static_cast<long long>(bytes_per_second / 1e6)) + " MB/s";
}

}  // namespace stint::detail
