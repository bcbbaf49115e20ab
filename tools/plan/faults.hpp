#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <numbers>
#include <random>
#include <string>
#include <vector>

#include <stint/core/error.hpp>

#include "json_output.hpp"

namespace planning {

inline constexpr double day = 86'400;
inline constexpr double most_outages = 1e6;

/// A time during which one host is down, in seconds.
struct outage {
  double begin;
  double length;
};

struct fault_history {
  std::vector<outage> outages;
  double horizon = 0;
};

inline void require_few(double outages) {
  if (outages <= most_outages) return;
  throw stint::config_error{
      fmt::format("that makes {:.3g} faults, which is too many to replay", outages)};
}

/// Each host fails at random, and takes the same time to repair.
inline fault_history at_rate(int hosts, double between_faults, double repair, double horizon) {
  const double rate = hosts / (between_faults + repair);
  require_few(rate * horizon);
  std::mt19937_64 random{1};  // NOLINT(bugprone-random-generator-seed): a plan can be repeated.
  const auto pause = [&] { return -std::log1p(-std::ldexp(double(random() >> 11U), -53)) / rate; };
  fault_history made{{}, horizon};
  for (auto time = pause(); time < horizon;) {
    made.outages.push_back({time, repair});
    time += pause();
  }
  return made;
}

/// Reads recorded faults: a JSON list of `{node_id, event_time, event_type}`, with times in days.
class fault_trace {
 public:
  explicit fault_trace(const std::string& path) {
    std::ifstream file{path};
    if (!file) throw stint::config_error{"cannot read " + path};
    std::multimap<double, std::pair<std::string, bool>> changes;
    try {
      const auto all = json::parse(file);
      for (const auto& each : all.get_ref<const json::array_t&>()) {
        const auto type = each.at("event_type").get<std::string>();
        const auto time = each.at("event_time").get<double>();
        if ((type != "fault_start" && type != "fault_end") || time < 0 || time > 1e6) {
          throw stint::config_error{"an event is " + json_text(each).substr(0, 200)};
        }
        changes.insert({time * day, {each.at("node_id").dump(), type == "fault_start"}});
      }
    } catch (const std::exception& problem) {
      throw stint::config_error{
          path + " is no list of fault_start and fault_end events: " + problem.what()};
    }
    pair_up(changes);
    if (nodes_.empty()) throw stint::config_error{path + " has no fault_start"};
  }

  int nodes() const { return static_cast<int>(nodes_.size()); }
  double span() const { return span_; }

  /// The trace was taken of `population` hosts over `horizon`. A larger job gets copies of it, each
  /// turned in time by another amount; a smaller one an even share of its hosts.
  fault_history tiled(int hosts, int population, double horizon) const {
    fault_history made{{}, horizon};
    for (int first = 0, copy = 0; first < hosts; first += population, ++copy) {
      const double turn = std::fmod(copy * std::numbers::phi, 1.0) * horizon;
      for (double index = 0; const auto& [node, outages] : nodes_) {
        if (first + index++ * population / nodes() >= hosts) break;
        for (const auto& [begin, length] : outages) {
          made.outages.push_back({std::fmod(begin + turn, horizon), length});
        }
      }
      require_few(double(made.outages.size()));
    }
    return made;
  }

 private:
  /// A node is down until all of its faults have ended, or the trace has.
  void pair_up(const std::multimap<double, std::pair<std::string, bool>>& changes) {
    span_ = changes.empty() ? 0 : changes.rbegin()->first;
    std::map<std::string, int> open;
    for (const auto& [time, change] : changes) {
      const auto& [node, begins] = change;
      const int before = open[node];
      open[node] = std::max(0, before + (begins ? 1 : -1));
      if (begins && before == 0) nodes_[node].push_back({time, span_ - time});
      if (!begins && before == 1) nodes_[node].back().length = time - nodes_[node].back().begin;
    }
  }

  std::map<std::string, std::vector<outage>> nodes_;
  double span_ = 0;
};

}  // namespace planning
