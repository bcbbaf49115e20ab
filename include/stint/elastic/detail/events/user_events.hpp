#pragma once

#include <climits>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/elastic/control_group.hpp>
#include <stint/elastic/detail/events/event_dispatcher.hpp>
#include <stint/elastic/step_vote.hpp>

namespace stint::detail {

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
