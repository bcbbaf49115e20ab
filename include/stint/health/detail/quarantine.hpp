#pragma once

#include <algorithm>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/time.hpp>
#include <stint/elastic/detail/run_markers.hpp>

namespace stint::detail {

/// The nodes that may not join a run, whether a finding or an operator has put them there. Every
/// call may block, and throw `storage_error`.
class quarantine {
 public:
  explicit quarantine(run_markers markers) : markers_{std::move(markers)} {}

  static std::string marker_of(const std::string& node) {
    return run_markers::escaped(prefix + node);
  }

  /// As they are spelt in their markers.
  std::vector<std::string> nodes() const {
    return run_markers::with_prefix(markers_.all(), prefix);
  }
  bool contains(const std::string& node) const { return markers_.has(marker_of(node)); }
  void add(const std::string& node) const { markers_.add(marker_of(node)); }
  void release(const std::string& node) const { markers_.remove(marker_of(node)); }

  /// It counts for `found_sick_within`. False if the node was there already.
  bool add_as_sick(const std::string& node) const {
    return markers_.add(marker_of(node), std::to_string(unix_time()));
  }

  int found_sick_within(seconds age) const {
    return static_cast<int>(std::ranges::count_if(nodes(), [&](const std::string& each) {
      const auto time = markers_.read(prefix + each).value_or("");
      return std::strtod(time.c_str(), nullptr) > unix_time() - age.count();
    }));
  }

 private:
  static constexpr const char* prefix = "quarantine-";

  run_markers markers_;
};

}  // namespace stint::detail
