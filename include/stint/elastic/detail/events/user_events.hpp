#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/events/event_dispatcher.hpp>
#include <stint/elastic/detail/membership/voting/assembly.hpp>

namespace stint::detail {

/// Logs the program's own events once, whichever ranks record them. The coordinator logs its own at
/// once. The next vote tells how many of each name the ranks have, and whoever has the most logs
/// those that the coordinator lacks.
class user_events {
 public:
  user_events(event_dispatcher& log, assembly members) : log_{&log}, members_{std::move(members)} {}

  /// Any thread may call.
  void record(event news) {
    if (members_.place().is_coordinator()) log_->record(news);
    const std::scoped_lock lock{mutex_};
    since_vote_[news.name].push_back(std::move(news));
  }

  void add_to_vote(histograms& counts) {
    const std::scoped_lock lock{mutex_};
    in_vote_ = std::exchange(since_vote_, {});
    const auto* prefix = members_.place().is_coordinator() ? logged : held;
    for (const auto& [name, events] : in_vote_) counts[prefix + name][events.size()] = 1;
  }

  /// Collective.
  void settle(const histograms& all) {
    for (auto topic = all.lower_bound(held); topic != all.end(); ++topic) {
      if (!topic->first.starts_with(held)) return;
      const auto name = topic->first.substr(std::string_view{held}.size());
      const auto [most, holders] = *topic->second.rbegin();
      const auto by_coordinator = all.find(logged + name);
      const auto first = by_coordinator == all.end() ? 0 : by_coordinator->second.begin()->first;
      if (first >= most) continue;
      const auto& mine = in_vote_[name];
      bool logs = mine.size() == most;
      if (holders > 1) {
        const auto lowest = members_.agree(logs ? "holds" : "").ranks_saying("holds").front();
        logs = lowest == members_.place().rank();
      }
      for (auto i = first; logs && i < most; ++i) log_->record(mine[i]);
    }
  }

 private:
  static constexpr const char* logged = "logged ";
  static constexpr const char* held = "held ";

  event_dispatcher* log_;
  assembly members_;
  std::mutex mutex_;
  std::map<std::string, std::vector<event>> since_vote_;
  std::map<std::string, std::vector<event>> in_vote_;
};

}  // namespace stint::detail
