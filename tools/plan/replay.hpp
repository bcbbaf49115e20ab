#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <stint/metrics/young_interval.hpp>

#include "faults.hpp"

namespace planning {

/// What each part of a recovery or a save takes, in seconds.
struct costs {
  double detection = 15;  ///< With the step that the fault breaks.
  double regrouping = 2;
  double restore = 20;  ///< From memory, with new communicators.
  double warm_up = 0;   ///< What the first step of a generation takes beyond a later one.
  double repeated = 5;  ///< Since the last snapshot.
  double rejoin = 22;
  double save = 1;  ///< What a checkpoint adds to the run.
  double write = 60;
  double load = 120;
  double slow_steps =
      0;  ///< No time, but the share of the steps' time that is beyond their best pace.

  double recovery() const { return detection + regrouping + restore; }
};

struct job_shape {
  int hosts = 1;
  int hosts_per_replica = 1;
  bool has_snapshots = true;
  std::optional<int> spares;
  std::optional<double> interval;
};

struct forecast {
  double goodput = 0;
  double interval = 0;
  int spares = 0;
  int faults = 0;
  int fallbacks = 0;                       ///< Faults that need a checkpoint.
  std::map<std::string, double> badput{};  ///< As shares of the allocation.
};

/// Walks a job through a history of faults, which is taken to repeat.
class replay {
 public:
  replay(const fault_history& history, const job_shape& shape, const costs& price)
      : shape_{shape}, price_{price}, horizon_{history.horizon} {
    for (const auto& [begin, length] : history.outages) {
      const double end = begin + std::min(length, horizon_);
      changes_.push_back({begin, 1});
      changes_.push_back({end > horizon_ ? end - horizon_ : end, -1});
      if (end > horizon_) ++down_at_start_;
    }
    // A fault of no length begins before it ends.
    std::ranges::sort(changes_, {},
                      [](const change& each) { return std::pair{each.time, -each.hosts_down}; });
    changes_.push_back({horizon_, 0});
  }

  forecast run() const {
    const int spares = shape_.spares.value_or(spares_for(0.99));
    // The faults that need a checkpoint do not depend on the interval.
    const int fallbacks = run(spares, horizon_).fallbacks;
    const auto best = stint::young_interval(stint::seconds{price_.save},
                                            stint::seconds{horizon_ / std::max(fallbacks, 1)},
                                            stint::seconds{price_.write});
    return run(spares, shape_.interval.value_or(std::max(best.count(), 1e-3)));
  }

 private:
  struct change {
    double time;
    int hosts_down;
  };

  /// The fewest spares that keep the job at its size for that share of the time.
  int spares_for(double share) const {
    std::map<int, double> time_at;
    int down = down_at_start_;
    for (double clock = 0; const auto& [time, more] : changes_) {
      time_at[down] += time - std::exchange(clock, time);
      down += more;
    }
    for (double covered = 0; const auto& [count, time] : time_at) {
      covered += time;
      if (covered >= share * horizon_) return count;
    }
    return 0;
  }

  /// Whole replicas are dropped, and the hosts that they leave over fill later gaps.
  int working_hosts(int down, int spares) const {
    const int healthy = std::clamp(shape_.hosts + spares - down, 0, shape_.hosts);
    return healthy - healthy % shape_.hosts_per_replica;
  }

  forecast run(int spares, double interval) const {
    forecast result{0, interval, spares};
    std::map<std::string, double> owed;  // Lost time that has yet to pass.
    int down = down_at_start_;
    double last_fault = -1e18;
    double last_fallback = -1e18;
    for (double clock = 0; const auto& [time, more] : changes_) {
      const int working = working_hosts(down, spares);
      pass(time - std::exchange(clock, time), double(working) / shape_.hosts, owed, result);
      down += more;
      if (more < 0 && working_hosts(down, spares) > working) {
        owed["rejoining"] = std::max(owed["rejoining"], price_.rejoin + price_.warm_up);
      }
      if (more <= 0) continue;
      ++result.faults;
      // A recovery that is under way starts over.
      owed["detection"] = price_.detection;
      owed["regrouping"] = price_.regrouping;
      owed["warm_up"] = price_.warm_up;
      const bool overlaps = time - std::exchange(last_fault, time) < price_.recovery();
      if (shape_.has_snapshots && !overlaps) {
        owed["restore"] = std::max(owed["restore"], price_.restore);
        owed["repeated_work"] += price_.repeated;
        continue;
      }
      owed["restore"] = price_.load;
      owed["repeated_work"] = std::max(owed["repeated_work"], interval / 2 + price_.write);
      if (time - std::exchange(last_fallback, time) >= price_.recovery()) ++result.fallbacks;
    }
    return result;
  }

  void pass(double time, double size, std::map<std::string, double>& owed, forecast& into) const {
    for (const auto* cause :
         {"detection", "regrouping", "restore", "warm_up", "rejoining", "repeated_work"}) {
      const double lost = std::min(owed[cause], time);
      owed[cause] -= lost;
      time -= lost;
      into.badput[cause] += lost / horizon_;
    }
    const double saving = time * price_.save / (into.interval + price_.save);
    into.badput["checkpoint_stall"] += saving / horizon_;
    into.badput["missing_ranks"] += (time - saving) * (1 - size) / horizon_;
    const double in_steps = (time - saving) * size / horizon_;
    into.badput["slow_steps"] += in_steps * price_.slow_steps;
    into.goodput += in_steps * (1 - price_.slow_steps);
  }

  job_shape shape_;
  costs price_;
  double horizon_;
  std::vector<change> changes_;
  int down_at_start_ = 0;
};

}  // namespace planning
