#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/detail/call_log.hpp>
#include <stint/core/mesh.hpp>
#include <stint/elastic/control_group.hpp>

namespace stint::detail {

/// Records the collectives that this rank calls in a step, to tell where a job hangs and whether
/// the ranks of each group have made the same calls.
class flight_recorder {
 public:
  using calls_by_group = std::map<std::string, std::vector<std::string>>;

  /// `color` tells the groups of one name apart. The log lives as long as this does.
  call_log& add(const std::string& name, int color, position place) {
    const std::scoped_lock lock{mutex_};
    return groups_.emplace_back(fmt::format("{} {}", color, name), place).log;
  }

  void close_with(const std::string& name) {
    for (auto& each : groups_) each.log.close_with(name);
  }

  void clear() {
    for (auto& each : groups_) each.log.clear();
  }

  /// The sum of these over all ranks is zero if they agree, so the check adds eight bytes to a
  /// vote.
  std::uint64_t checksum() const {
    std::uint64_t sum = 0;
    for (const auto& each : groups_) {
      const auto weight = each.place.index == 0 ? 1 - each.place.count : 1;
      sum +=
          static_cast<std::uint64_t>(weight) * call_log::mix(each.log.summarise().digest, each.key);
    }
    return sum;
  }

  /// Any thread may call these three.
  std::uint64_t total_calls() const {
    const std::scoped_lock lock{mutex_};
    std::uint64_t total = 0;
    for (const auto& each : groups_) total += each.log.summarise().total;
    return total;
  }

  std::vector<std::string> recent_calls() const {
    const std::scoped_lock lock{mutex_};
    std::vector<std::string> calls;
    for (const auto& each : groups_) {
      for (const auto& made : each.log.recent_calls())
        calls.push_back(name_in(each.key) + " " + made);
    }
    return calls;
  }

  std::string last_call_on(const std::string& name) const {
    const std::scoped_lock lock{mutex_};
    for (const auto& each : groups_) {
      if (name_in(each.key) == name) return each.log.summarise().last.text() + " on " + name;
    }
    return name;
  }

  /// The step's calls so far. They are compared only with those of the same `occasion`.
  calls_by_group recorded_calls(const std::string& occasion) const {
    calls_by_group all;
    for (const auto& each : groups_) all[occasion + "/" + each.key] = each.log.first_calls();
    return all;
  }

  /// Collective. Throws `config_error` with two calls that should have been the same.
  static void require_same_calls(control_group& ranks, const calls_by_group& own) {
    std::map<std::string, std::pair<int, std::vector<std::string>>> longest;  // With its rank.
    for (auto& [recorded, callers] : ranks.by_value("the step's calls", own)) {
      for (auto& [key, calls] : recorded) {
        const auto& [other, seen] = longest[key];
        const auto [mine, theirs] = std::ranges::mismatch(calls, seen);
        if (mine != calls.end() && theirs != seen.end()) {
          throw config_error{fmt::format(
              "rank {} called {} where rank {} called {}, as call {} of the step on {}",
              callers.front(), *mine, other, *theirs, mine - calls.begin() + 1, name_in(key))};
        }
        if (mine != calls.end()) longest[key] = {callers.front(), std::move(calls)};
      }
    }
  }

 private:
  struct group {
    group(std::string identity, position own) : key{std::move(identity)}, place{own} {}

    std::string key;
    position place;
    call_log log;
  };

  static std::string name_in(const std::string& key) { return key.substr(key.find(' ') + 1); }

  mutable std::mutex mutex_;
  std::list<group> groups_;
};

}  // namespace stint::detail
