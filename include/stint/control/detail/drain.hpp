#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include <stint/elastic/detail/membership/voting/assembly.hpp>
#include <stint/job/detail/services.hpp>

namespace stint::detail {

/// Lets ranks go that the scheduler or a finding has told to, with nothing lost.
class drain_policy {
 public:
  /// Both are collective, and act on the step that has just been committed.
  struct means {
    std::function<void()> secure_snapshot;
    std::function<void()> save_durably;
    bool is_anything_split;
  };

  drain_policy(services& job, const generation_view& place)
      : job_{&job}, members_{job.control, place} {}

  /// For this rank's vote.
  bool is_wanted() const { return !job_->is_stopping && !wish().empty(); }

  /// Collective, after a vote in which a rank wanted it. The job is then stopping, or else the
  /// generation has ended and the leavers with it.
  void see_off(std::int64_t step, const means& with) {
    const auto [mine, all] = gather_wishes();
    const auto& host = job_->setup.host;
    const bool is_evicted = all.answers.contains(evicted + host);
    const bool leaves = !mine.empty() || is_evicted;
    const bool is_gone_for_good = mine == told || is_evicted;
    const auto leavers =
        members_.agree(leaves ? (is_gone_for_good ? "+" : "-") + host : "").distinct();
    const bool does_any_stay = leavers.front().empty();
    const bool are_all_gone = !does_any_stay && leavers.back().starts_with('+');
    if (all.answers.contains(stop) || are_all_gone) {
      job_->is_stopping = job_->is_preempted = true;
      return announce("preemption", step,
                      all.answers.contains(stop) ? stop : "all ranks have to leave");
    }

    std::set<std::string> hosts;
    for (const auto& each : leavers) {
      if (!each.empty()) hosts.insert(each.substr(1));
    }
    const auto self = event_dispatcher::name_of_process(host, ::getpid());
    job_->events->expect_departure(members_.agree(leaves ? self : "").distinct());
    announce("departure", step, "ranks leave " + name_some({hosts.begin(), hosts.end()}, 16));
    with.secure_snapshot();
    // A snapshot's replica is safe only from the loss of one host.
    const bool has_replicas = job_->setup.snapshots && hosts.size() == 1;
    if (!does_any_stay || (with.is_anything_split && !has_replicas)) with.save_durably();
    job_->events->flush();
    members_.end_generation();
    if (!leaves) return;
    const auto cause = mine == told ? mine : job_->health->desk().cause();
    job_->fate->leave(members_.place().generation,
                      cause.empty() ? "its host has been evicted" : cause);
  }

 private:
  static constexpr const char* stop = "it was told to stop, or its time is nearly up";
  static constexpr const char* told = "it has been told to leave";
  static constexpr const char* evicted = "evict ";
  /// A scheduler's signals reach the hosts one after another.
  static constexpr seconds skew{0.5};

  std::string wish() const {
    if (job_->notices.must_stop(job_->steps.longest())) return stop;
    if (preemption::must_leave()) return told;
    const auto verdict = job_->health->desk().verdict();
    if (verdict == remedy::evict) return evicted + job_->setup.host;
    return verdict == remedy::restart ? "restart" : "";
  }

  /// If only some have been told to leave, the others wait a moment for the same news.
  std::pair<std::string, vote_set> gather_wishes() const {
    for (const auto deadline = deadline_after(skew);; std::this_thread::sleep_for(skew / 50)) {
      const auto mine = wish();
      auto all = members_.agree(mine.empty() && clock::now() < deadline ? "undecided" : mine);
      const auto has = [&](const char* answer) { return all.answers.contains(answer); };
      if (has(stop) || !has(told) || !has("undecided")) return {mine, std::move(all)};
    }
  }

  void announce(const char* name, std::int64_t step, const std::string& cause) const {
    const auto& place = members_.place();
    job_->events->record_once(place, {name, place.generation, {{"step", step}, {"cause", cause}}});
  }

  services* job_;
  assembly members_;
};

}  // namespace stint::detail
