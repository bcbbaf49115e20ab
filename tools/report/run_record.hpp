#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <stint/metrics/event_queries.hpp>
#include <stint/metrics/ledger.hpp>

#include "series.hpp"
#include "stores.hpp"

namespace report {

/// What a person calls a cause of badput.
inline std::string label_of(std::string cause) {
  if (cause.starts_with("section.")) return "section " + cause.substr(8);
  std::ranges::replace(cause, '_', ' ');
  return cause;
}

/// An event that the timeline and the trace mark.
struct notice {
  std::string name;  ///< Its event's.
  double time = 0;
  std::string sentence;
  std::vector<int> culprits{};  ///< Their ranks.
};

/// All that the outputs show of a run, from one reading of its log. Its times are on one clock.
class run_record : public stint::run_progress {
 public:
  struct reading {
    /// Whether to fill `series` and `notices`, which the totals do not need.
    bool keeps_history = false;
    std::function<bool()> owns_ranks{};  ///< As for `stint::replay_run`.
    std::function<void(const stint::event&)> on_event{};
  };

  run_record(std::string location, const reading& how) : name{std::move(location)} {
    stint::run_observer observer{.on_event = [&](const stint::event& entry) {
      count(entry);
      if (how.on_event) how.on_event(entry);
    }};
    if (how.keeps_history) keep_history(observer);
    run_progress::operator=(stint::replay_run(open_existing(name), observer, how.owns_ranks));
  }

  void require_generation() const {
    if (summary.generations > 0) return;
    throw stint::config_error{name + " has no generation in its event log; is it a run directory?"};
  }

  double begin() const { return summary.timeline.empty() ? 0 : summary.timeline.front().begin; }
  double end() const { return summary.timeline.empty() ? 0 : summary.timeline.back().end; }

  double share_of(double rank_seconds) const {
    return summary.allocated > 0 ? rank_seconds / summary.allocated : 0;
  }

  std::string name;
  std::map<std::int64_t, std::int64_t> ranks;  ///< By generation.
  std::int64_t most_ranks = 1;                 ///< That any generation had or wanted.
  std::map<std::string, double> findings;      ///< By node.
  std::vector<notice> notices;
  /// The samples of the steps that have survived, which can be none.
  std::map<std::string, report::series> series;

 private:
  void count(const stint::event& entry) {
    if (entry.name == "finding") ++findings[entry.text("node")];
    if (entry.name != "generation") return;
    if (const auto* members = entry.find<std::vector<stint::member>>("members")) {
      ranks[entry.generation] = std::ssize(*members);
      most_ranks = std::max({most_ranks, std::ssize(*members), stint::count_in(entry, "wanted")});
    }
  }

  void keep_history(stint::run_observer& observer) {
    observer.on_incident = [this](const stint::event& entry, const std::string& sentence) {
      notices.push_back({entry.name, entry.time, sentence});
      if (const auto* culprits = entry.find<std::vector<stint::member>>("culprits")) {
        for (const auto& each : *culprits) notices.back().culprits.push_back(each.rank);
      }
    };
    observer.on_sample = [this, file = std::make_shared<sample_file>()](const std::string& of,
                                                                        const sample& next) {
      series.try_emplace(of, file).first->second.push(next);
    };
    observer.on_rewind = [this](std::int64_t step) {
      for (auto& [of, samples] : series) samples.abandon_after(step);
    };
  }
};

}  // namespace report
