#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/detail/call_log.hpp>
#include <stint/core/detail/posix.hpp>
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
      for_each_route(each, [&](const std::string& route, bool is_sent, const auto& totals) {
        const auto term = call_log::mix(totals.digest, route);
        sum += is_sent ? term : -term;
      });
    }
    return sum;
  }

  /// Collective, once the checksums have not added up. Throws `config_error` with the difference.
  [[noreturn]] void explain_mismatch(control_group& ranks) const {
    require_same_calls(ranks, recorded_calls(""));
    require_matched_transfers(ranks);
    throw config_error{"the ranks have called different collectives late in a long step"};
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

  /// Calls `action(route, is_sent, totals)` for the step's transfers to and from each peer. Both
  /// ends give a route the same key.
  template <class Action>
  static void for_each_route(const group& each, Action action) {
    const auto route = [&](int from, int to) {
      return fmt::format("{}, from its rank {} to its rank {}", each.key, from, to);
    };
    const auto [sent, received] = each.log.step_transfers();
    for (const auto& [to, totals] : sent) action(route(each.place.index, to), true, totals);
    for (const auto& [from, totals] : received)
      action(route(from, each.place.index), false, totals);
  }

  void require_matched_transfers(control_group& ranks) const {
    calls_by_group own;  // For each route, what was sent and what was received.
    for (const auto& each : groups_) {
      for_each_route(each, [&](const std::string& route, bool is_sent, const auto& totals) {
        own[route].resize(2);
        own[route][is_sent ? 0 : 1] =
            fmt::format("{} bytes in {} transfers (checksum {:x})", totals.bytes, totals.messages,
                        totals.digest % 0x1000000);
      });
    }
    std::map<std::string, std::pair<std::string, std::string>> all;
    for (const auto& [recorded, callers] : ranks.by_value("the step's transfers", own)) {
      for (const auto& [route, ends] : recorded) {
        all[route].first += ends.at(0);
        all[route].second += ends.at(1);
      }
    }
    for (const auto& [route, ends] : all) {
      const auto& [sent, received] = ends;
      if (sent == received) continue;
      throw config_error{fmt::format(
          "on {}, the step sent {} but received {}; each send needs a receive of the same size in "
          "the same step",
          name_in(route), sent.empty() ? "nothing" : sent,
          received.empty() ? "nothing" : received)};
    }
  }

  mutable std::mutex mutex_;
  std::list<group> groups_;
};

/// What the training thread is doing in one generation, for the watchdog and for dumps. The thread
/// says so itself, and any thread may ask.
class thread_activity {
 public:
  /// The name of a group that has a call under way, if any has.
  using pending_probe = std::function<std::optional<std::string>()>;

  struct status {
    instant last_progress;
    std::optional<std::string> awaited;  ///< A collective, the vote or the device.
    std::optional<instant> device_wait_begun;
    std::optional<instant> step_ended;  ///< Set while the thread is between two steps.
  };

  flight_recorder& calls() { return calls_; }

  void probe_with(pending_probe probe) {
    const std::scoped_lock lock{mutex_};
    probe_ = std::move(probe);
  }

  /// `untimed` has been spent in a declared section, or frozen.
  void note_progress(seconds untimed = {}) {
    const std::scoped_lock lock{mutex_};
    last_progress_ = clock::now();
    untimed_ += untimed;
  }

  /// The loop has asked whether steps remain, and goes on to the next.
  void begin_step() {
    const std::scoped_lock lock{mutex_};
    has_begun_step_ = true;
    if (std::exchange(step_ended_, std::nullopt)) last_progress_ = clock::now();
  }

  /// At a commit. A loop that does not say where its steps begin is never between two.
  void end_step() {
    const std::scoped_lock lock{mutex_};
    step_ended_.reset();
    if (std::exchange(has_begun_step_, false)) step_ended_ = clock::now();
  }

  /// The time since the last call, less what was untimed.
  seconds lap() {
    const std::scoped_lock lock{mutex_};
    const auto begun = std::exchange(lap_begun_, clock::now());
    return std::max(seconds{0}, seconds{lap_begun_ - begun} - std::exchange(untimed_, {}));
  }

  /// Calls `wait`, which the end of the generation must be able to cut short.
  void wait_for(const char* what, const std::function<void()>& wait, bool is_on_device = true) {
    {
      const std::scoped_lock lock{mutex_};
      awaited_ = what;
      last_progress_ = clock::now();
      if (is_on_device) device_wait_begun_ = last_progress_;
    }
    const scope_exit clear{[&] {
      const std::scoped_lock lock{mutex_};
      awaited_ = nullptr;
      device_wait_begun_.reset();
    }};
    wait();
  }

  status look() {
    const std::scoped_lock lock{mutex_};
    status now{last_progress_, std::nullopt, device_wait_begun_, step_ended_};
    if (const auto group = probe_ ? probe_() : std::nullopt) {
      now.awaited = calls_.last_call_on(group->empty() ? "the world" : *group);
    } else if (awaited_ != nullptr) {
      now.awaited = awaited_;
    }
    return now;
  }

 private:
  flight_recorder calls_;
  std::mutex mutex_;
  pending_probe probe_;
  instant last_progress_ = clock::now();
  instant lap_begun_ = last_progress_;
  seconds untimed_{};
  const char* awaited_ = nullptr;
  std::optional<instant> device_wait_begun_;
  std::optional<instant> step_ended_;
  bool has_begun_step_ = false;
};

}  // namespace stint::detail
