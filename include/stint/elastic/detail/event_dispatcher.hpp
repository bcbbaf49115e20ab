#pragma once

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/printable.hpp>
#include <stint/elastic/control_group.hpp>
#include <stint/elastic/detail/membership/local_view.hpp>
#include <stint/elastic/step_vote.hpp>
#include <stint/metrics/detail/summary_keeper.hpp>
#include <stint/metrics/event_log.hpp>

namespace stint::detail {

/// Passes a job's events to the log, to the program's observer and to standard error, and sees to
/// it that what all ranks know is logged once.
class event_dispatcher {
 public:
  event_dispatcher(any_store run, bool prints_notices, event_sink observer)
      : log_{run},
        summary_{std::move(run)},
        notices_{prints_notices},
        observer_{std::move(observer)} {}

  /// For what only this process knows. Any thread may call.
  void record(const event& news) {
    if (is_expected_fault(news)) return;
    log_.record(news);
    if (observer_) observer_(news);
    if (const auto notice = notices_ ? notice_of(news) : std::nullopt) {
      std::fputs(("stint: " + printable(*notice, news.name == "dump" ? "\n\t" : "") + "\n").c_str(),
                 stderr);
    }
  }

  /// For what every member knows: the coordinator records it. The others keep the latest steps,
  /// in case it dies before they are written.
  void record_once(const local_view& place, event news) {
    if (place.is_coordinator() && news.name == "step") summary_.count_step();
    if (place.is_coordinator()) return record(news);
    if (news.name != "step") return;
    if (backups_.size() == steps_kept) backups_.pop_front();
    backups_.emplace_back(place.coordinator.where.id, std::move(news));
  }

  /// That this process, a host and a pid, will miss the next generation is no fault.
  void expect_departure(const std::pair<std::string, int>& process) {
    const std::scoped_lock lock{mutex_};
    leavers_.insert(process);
  }

  /// A new coordinator logs the steps that a lost one may not have written.
  void begin_generation(const local_view& place) {
    generation_ = place.generation;
    std::vector<event> orphans;
    for (auto& [recorder, step] : backups_) {
      // The coordinator has the steps that it has seen, and writes them if their recorder is gone.
      const bool is_gone = !place.has_member(recorder) &&
                           std::ranges::count(place.spares, recorder, &process::id) == 0;
      if (place.is_coordinator() && is_gone) orphans.push_back(step);
      if (place.coordinator.since <= step.generation) recorder = place.coordinator.where.id;
    }
    if (place.is_coordinator()) backups_.clear();
    record_missing(log_, std::move(orphans));
  }

  void record_rejection(const std::string& ip, const std::string& why) {
    if (++rejections_ > 100) return;  // A port scanner must not fill the log.
    record({"rejected", generation_, {{"peer", ip}, {"cause", why}}});
  }

  void flush() const { log_.flush(seconds{5}); }

 private:
  static constexpr std::size_t steps_kept = 256;

  bool is_expected_fault(const event& news) {
    const auto* culprits =
        news.name == "fault" ? news.find<std::vector<member>>("culprits") : nullptr;
    if (culprits == nullptr || culprits->empty()) return false;
    const std::scoped_lock lock{mutex_};
    return std::ranges::all_of(
        *culprits, [&](const member& each) { return leavers_.erase({each.host, each.pid}) > 0; });
  }

  event_log log_;
  summary_keeper summary_;
  bool notices_;
  event_sink observer_;
  std::atomic<std::int64_t> generation_ = 0;
  std::atomic<std::int64_t> rejections_ = 0;
  std::list<std::pair<process_id, event>> backups_;
  std::mutex mutex_;
  std::set<std::pair<std::string, int>> leavers_;
};

/// Logs the program's own events once, whichever ranks record them. The coordinator logs its own at
/// once. The next vote tells how many of each name the ranks have, and whoever has the most logs
/// those that the coordinator lacks.
class user_events {
 public:
  user_events(event_dispatcher& log, control_group& ranks) : log_{&log}, ranks_{&ranks} {}

  /// Any thread may call.
  void record(event news) {
    if (ranks_->is_coordinator()) log_->record(news);
    const std::scoped_lock lock{mutex_};
    since_vote_[news.name].push_back(std::move(news));
  }

  void add_to(step_vote& mine) {
    const std::scoped_lock lock{mutex_};
    in_vote_ = std::exchange(since_vote_, {});
    const auto* prefix = ranks_->is_coordinator() ? logged : held;
    for (const auto& [name, events] : in_vote_) mine.count(prefix + name, events.size());
  }

  /// Collective.
  void log_missing(const step_vote& vote) {
    const auto& all = vote.raw().counts;
    for (auto topic = all.lower_bound(held); topic != all.end(); ++topic) {
      if (!topic->first.starts_with(held)) return;
      const auto name = topic->first.substr(std::string_view{held}.size());
      const auto [most, holders] = *topic->second.rbegin();
      const auto& by_coordinator = vote.counts(logged + name);
      const auto first = by_coordinator.empty() ? 0 : by_coordinator.begin()->first;
      if (first >= most) continue;
      const auto& mine = in_vote_[name];
      bool logs = mine.size() == most;
      if (holders > 1) {
        logs =
            ranks_->max("who logs an event", logs ? -ranks_->rank() : INT_MIN) == -ranks_->rank();
      }
      for (auto i = first; logs && i < most; ++i) log_->record(mine[i]);
    }
  }

 private:
  static constexpr const char* logged = "stint: logged ";
  static constexpr const char* held = "stint: held ";

  event_dispatcher* log_;
  control_group* ranks_;
  std::mutex mutex_;
  std::map<std::string, std::vector<event>> since_vote_;
  std::map<std::string, std::vector<event>> in_vote_;
};

}  // namespace stint::detail
