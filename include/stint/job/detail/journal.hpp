#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <list>
#include <utility>
#include <vector>

#include <stint/elastic/detail/station.hpp>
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
  void record_once(const station& place, event news) {
    if (place.is_coordinator()) return record(news);
    if (news.name != "step") return;
    if (entrusted_.size() == steps_kept) entrusted_.pop_front();
    entrusted_.emplace_back(place.coordinator.where.id, std::move(news));
  }

  /// A new coordinator makes up for a lost one.
  void begin_generation(const station& place) {
    generation_ = place.generation;
    std::vector<event> orphans;
    for (auto& [recorder, step] : entrusted_) {
      // The coordinator has the steps that it has seen, and writes them if their recorder is gone.
      const bool is_gone = !place.has_member(recorder) &&
                           std::ranges::count(place.spares, recorder, &process::id) == 0;
      if (place.is_coordinator() && is_gone) orphans.push_back(step);
      if (place.coordinator.since <= step.generation) recorder = place.coordinator.where.id;
    }
    if (place.is_coordinator()) entrusted_.clear();
    log_.record_missing(std::move(orphans));
  }

  void turned_away(const std::string& ip, const std::string& why) {
    if (++strangers_ > 100) return;  // A port scanner must not fill the log.
    record({"rejected", generation_, {{"peer", ip}, {"cause", why}}});
  }

  void flush() const { log_.flush(seconds{5}); }

 private:
  static constexpr std::size_t steps_kept = 256;

  event_log log_;
  bool notices_;
  event_sink observer_;
  std::atomic<std::int64_t> generation_ = 0;
  std::atomic<std::int64_t> strangers_ = 0;
  std::list<std::pair<process_id, event>> entrusted_;
};

}  // namespace stint::detail
