#pragma once

#include <fmt/core.h>

#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include <stint/core/detail/histogram.hpp>
#include <stint/core/event.hpp>
#include <stint/core/mesh.hpp>
#include <stint/elastic/step_report.hpp>
#include <stint/health/detail/straggler_watch.hpp>
#include <stint/health/finding.hpp>

namespace stint::detail {

inline bool is_of_model(const mesh& ranks, const std::string& axis) {
  return !ranks.is_elastic(axis) && axis != "data";
}

/// The same on all ranks that hold the same part of the model, and so do the same with their data.
inline std::string role_in(const mesh& ranks) {
  std::string role;
  for (const auto& [name, size] : ranks.axes()) {
    if (is_of_model(ranks, name)) role += " " + std::to_string(ranks.along(name).index);
  }
  return role;
}

/// Times this rank's part of each step of a generation, and reads all ranks' times from the vote.
class step_clock {
 public:
  /// What a step has lost, besides its waits in collectives.
  struct delays {
    seconds checkpoints{};
    seconds data{};
    std::map<std::string, seconds> sections{};
  };

  step_clock(const mesh& ranks, double straggler_factor)
      : role_{role_in(ranks)}, straggler_{straggler_factor} {}

  void start() { restored_ = step_begun_ = clock::now(); }

  /// For this rank's vote.
  histograms measure(const step_report& report, std::optional<seconds> in_collectives,
                     const delays& lost) {
    histograms mine;
    const auto add = [&](const std::string& field, seconds time) {
      if (time > worth_logging) mine[most + field][bucket_of(time)] = 1;
    };
    add("blocked_s", lost.checkpoints);
    add("data_wait_s", lost.data);
    for (const auto& [name, time] : lost.sections) add("section." + name, time);
    auto own = report.compute;
    if (!own && in_collectives && lost.sections.empty()) {
      own = elapsed_since(step_begun_) - *in_collectives - lost.checkpoints - lost.data;
    }
    own_.reset();
    if (!own) return mine;
    own_ = {fmt::format("{}{} {}", compute, role_, report.work), bucket_of(*own)};
    mine[own_->first][own_->second] = 1;
    return mine;
  }

  /// At the verdict, so that the wait for it counts as nobody's work.
  void begin_step() { step_begun_ = clock::now(); }

  /// A step is delayed by its slowest rank.
  void describe(const histograms& all, int ranks, event& news) const {
    const auto set = [&](const std::string& field, seconds time) {
      news.fields[field] = std::round(time.count() * 1e6) / 1e6;
    };
    set("elapsed_s", elapsed_since(restored_));
    seconds total{};
    seconds longest{};
    int timed = 0;
    for (const auto& [topic, values] : all) {
      const auto highest = time_of(values.rbegin()->first);
      if (topic.starts_with(most)) set(topic.substr(std::string_view{most}.size()), highest);
      if (!topic.starts_with(compute)) continue;
      longest = std::max(longest, highest);
      timed += total_of(values);
      for (const auto& [bucket, count] : values) total += time_of(bucket) * count;
    }
    if (timed != ranks) return;
    set("compute_s", total / ranks);
    set("waiting_s", longest - total / ranks);
  }

  /// Evicting a host pays only if another can take its place.
  std::optional<finding> judge(const histograms& all, bool has_substitute) {
    if (!own_ || !all.contains(own_->first)) return std::nullopt;
    const auto usual = straggler_.note(own_->second, all.at(own_->first));
    if (!usual) return std::nullopt;
    return finding{"straggler",
                   fmt::format("it computes for {:.1f} ms where its peers take {:.1f} ms, and was "
                               "late in {} of the last {} steps",
                               1e3 * time_of(own_->second).count(), 1e3 * usual->count(),
                               straggler_watch::enough, straggler_watch::window),
                   has_substitute ? remedy::evict : remedy::ignore};
  }

 private:
  static constexpr const char* most = "most ";
  static constexpr const char* compute = "compute";
  static constexpr seconds worth_logging{1e-4};

  std::string role_;
  straggler_watch straggler_;
  instant restored_ = clock::now();
  instant step_begun_ = restored_;
  std::optional<std::pair<std::string, std::uint64_t>> own_;  ///< Its topic and its bucket.
};

}  // namespace stint::detail
