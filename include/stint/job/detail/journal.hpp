#pragma once

#include <cstdio>
#include <list>
#include <utility>
#include <vector>

#include <stint/elastic/detail/roster.hpp>
#include <stint/job/options.hpp>
#include <stint/metrics/event_log.hpp>

namespace stint::detail {

/// Takes a job's events to the log and the observers, so that each is told once.
class journal {
 public:
  journal(any_store run, const options& setup)
      : log_{std::move(run)}, notices_{setup.notices}, observer_{setup.on_event} {}

  /// For what only this process knows. Any thread may call.
  void record(const event& news) {
    log_.record(news);
    if (observer_) observer_(news);
    if (const auto notice = notices_ ? notice_of(news) : std::nullopt) {
      std::fputs(("stint: " + *notice + "\n").c_str(), stderr);
    }
  }

  /// For what every member knows: the coordinator records it. The others keep the latest steps,
  /// in case it dies before they are written.
  void record_once(const roster& members, int rank, event news) {
    if (rank == members.coordinator) return record(news);
    if (news.name != "step") return;
    if (entrusted_.size() == steps_kept) entrusted_.pop_front();
    entrusted_.emplace_back(members.at(members.coordinator).who.id(), std::move(news));
  }

  /// A new coordinator makes up for a lost one.
  void begin_generation(const roster& members, int rank) {
    if (rank != members.coordinator) return;
    std::vector<event> orphans;
    for (auto& [recorder, step] : std::exchange(entrusted_, {})) {
      if (!members.rank_of(recorder)) orphans.push_back(std::move(step));
    }
    if (!orphans.empty()) log_.record_missing(std::move(orphans));
  }

  void flush() const { log_.flush(seconds{5}); }

 private:
  static constexpr std::size_t steps_kept = 256;

  event_log log_;
  bool notices_;
  event_sink observer_;
  std::list<std::pair<process_id, event>> entrusted_;
};

}  // namespace stint::detail
