#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <stint/core/detail/random.hpp>
#include <stint/core/event.hpp>
#include <stint/core/run_program.hpp>
#include <stint/core/within_cap.hpp>
#include <stint/health/check_result.hpp>
#include <stint/health/detail/checks/expectations.hpp>
#include <stint/health/detail/domain_findings.hpp>
#include <stint/health/detail/interfaces.hpp>
#include <stint/health/detail/quarantine.hpp>
#include <stint/health/finding.hpp>
#include <stint/health/options.hpp>

namespace stint::detail {

/// Decides what a finding about this process leads to: it asks the policy, logs the answer, and
/// puts the node in quarantine if need be. What other hosts of the NVLink domain find too is one
/// event, which quarantines nobody and uses up no restarts. Any thread may call, and may be held up
/// by a store, by the user's command, or for as long as the other hosts need to look.
class remediation {
 public:
  /// `hosts` is how many the job has.
  remediation(health_options rules, const domain_findings::origin& self, int hosts,
              const any_store& rendezvous, event_sink on_event)
      : rules_{std::move(rules)},
        host_{self.host},
        node_{self.node},
        markers_{rendezvous},
        domain_{rendezvous, self, rules_.fabric_timeout},
        on_event_{std::move(on_event)} {
    if (rules_.max_quarantined < 0) rules_.max_quarantined = std::max(2, hosts / 10);
  }

  void follow(std::int64_t generation, int rank) {
    generation_ = generation;
    rank_ = rank;
  }

  int rank() const { return rank_; }

  /// The strongest that has been chosen for this process.
  remedy verdict() const { return verdict_; }

  std::string cause() const {
    const std::scoped_lock lock{cause_mutex_};
    return cause_;
  }

  const domain_findings& domain() const { return domain_; }

  /// Logs that this process waits for its fabric, and tells the other hosts.
  void announce_wait(const fabric_status& status) const {
    or_warn([&] { domain_.note(fabric_check); });
    on_event_({"waiting", generation_, {{"cause", host_ + ": " + status.evidence}}});
  }

  /// The cap does not hold for a wrong result, since the job could not go on with this process.
  void handle(finding sign, certainty how_sure = certainty::observed) {
    const std::scoped_lock one_at_a_time{mutex_};
    const bool is_wrong = how_sure != certainty::observed;
    const bool counts_restarts = how_sure != certainty::suspected;
    auto chosen = decide(sign, counts_restarts);
    if (++logged_[sign.check] > most_logged && !is_wrong && (chosen <= verdict_ || was_capped_))
      return;
    const auto kind = is_wrong ? "" : domain_.kind_of(sign);
    chosen = weigh_in_domain(kind, chosen);
    if (chosen == remedy::restart && kind.empty() && counts_restarts &&
        !std::exchange(has_noted_restart_, true))
      or_warn([&] { note_restart(); });
    auto news = about_self("finding", {{"check", sign.check}, {"evidence", sign.evidence}});
    news.fields["remedy"] = std::array{"ignore", "restart", "evict"}.at(std::size_t(chosen));
    if (!sign.peer.empty()) news.fields["peer"] = sign.peer;
    on_event_(news);
    if (chosen <= verdict_) return;
    const auto cause = sign.check + ": " + sign.evidence;
    was_capped_ = chosen == remedy::evict && !put_in_quarantine(cause, is_wrong);
    if (was_capped_ && !is_wrong) return;
    const std::scoped_lock lock{cause_mutex_};
    cause_ = cause;
    verdict_ = chosen;
  }

  /// Logs an admission or a refusal. Gives the failures, unless the policy ignores them all.
  std::string admit(const std::vector<check_result>& results) {
    const std::scoped_lock one_at_a_time{mutex_};
    auto news = about_self("admission", {});
    std::string failures;
    std::vector<std::string> kinds;  // Of the failures that call for an eviction.
    for (const auto& [name, status, detail] : results) {
      news.fields["check." + name] = name_of(status) + ": " + detail;
      if (status != check_status::fail) continue;
      finding sign{name, detail, remedy::evict};
      const auto chosen = decide(sign);
      if (chosen == remedy::evict && !is_of_shared_service(name, detail))
        kinds.push_back(domain_.kind_of(sign));
      if (chosen != remedy::ignore)
        failures += fmt::format("{}{}: {}", failures.empty() ? "" : "; ", name, detail);
    }
    news.fields["status"] = failures.empty() ? "admitted" : "refused";
    if (!failures.empty()) news.fields["evidence"] = failures;
    on_event_(news);
    // The checks go from causes to effects: with its fabric down, a GPU cannot start CUDA either.
    if (!kinds.empty() && weigh_in_domain(kinds.front(), remedy::evict) == remedy::evict)
      put_in_quarantine(failures, false);
    return failures;
  }

 private:
  static constexpr int most_logged = 20;     ///< Of each check, in one process.
  static constexpr seconds longest_look{7};  ///< Within the time that a dying process allows.

  event about_self(const char* name, std::map<std::string, event::value> fields) const {
    fields.insert({{"host", host_}, {"node", node_}, {"pid", std::int64_t{::getpid()}}});
    if (rank_ >= 0) fields["rank"] = std::int64_t{rank_};
    return {name, generation_, std::move(fields)};
  }

  void or_warn(const std::function<void()>& action) const try {
    action();
  } catch (const error& problem) {
    on_event_({"warning", generation_, {{"cause", std::string{problem.what()}}}});
  }

  std::string restart_prefix() const { return run_markers::escaped("restart-" + node_ + "@"); }

  /// All of a node's processes in one generation count as one.
  void note_restart() const {
    markers_.add(restart_prefix() +
                 (generation_ > 0 ? std::to_string(generation_) : random_token()));
  }

  int earlier_restarts() const {
    auto generations = domain_.generations_alone();
    for (auto& each : run_markers::with_prefix(markers_.all(), restart_prefix()))
      generations.insert(std::move(each));
    generations.erase(std::to_string(generation_));
    return static_cast<int>(generations.size());
  }

  /// Tells the domain of a finding of that kind, if it has one. An eviction becomes a restart if
  /// another host makes the same finding by its next look.
  remedy weigh_in_domain(const std::string& kind, remedy chosen) const {
    if (kind.empty() || (chosen == remedy::ignore && kind != fabric_check)) return chosen;
    or_warn([&] {
      domain_.note(kind, generation_);
      if (chosen != remedy::evict || verdict_ == remedy::evict) return;
      const auto longest_wait = std::min(rules_.monitor_interval, longest_look) + seconds{1};
      const auto deadline = deadline_after(longest_wait);
      while (!domain_.is_shared(kind)) {
        if (clock::now() > deadline) return;
        std::this_thread::sleep_for(longest_wait / 20);
      }
      chosen = remedy::restart;
    });
    return chosen;
  }

  remedy decide(finding& sign, bool counts_restarts = true) const {
    if (counts_restarts && sign.advice == remedy::restart && sign.check != fabric_check) {
      or_warn([&] { sign.earlier_restarts = earlier_restarts(); });
    }
    try {
      return rules_.policy(sign);
    } catch (const std::exception& problem) {
      on_event_(
          {"warning", generation_, {{"cause", fmt::format("the policy: {}", problem.what())}}});
      return default_policy(sign);
    }
  }

  /// Whether the node is now in quarantine. Of its processes, the first to get here acts.
  bool put_in_quarantine(const std::string& cause, bool ignores_cap) const {
    std::string status = "failed";
    or_warn([&] {
      bool is_first = false;
      const bool is_in = quarantine_.contains(node_) ||
                         change_within_cap(
                             ignores_cap ? INT_MAX : rules_.max_quarantined,
                             [&] { return quarantine_.found_sick_within(std::chrono::days{1}); },
                             [&] { is_first = quarantine_.add_as_sick(node_); },
                             [&] { quarantine_.release(node_); });
      status = is_first ? "done" : "";
      if (!is_in) status = "capped";
    });
    if (status.empty()) return true;
    on_event_(about_self("quarantine", {{"status", status}, {"evidence", cause}}));
    if (status == "done" && !rules_.on_quarantine.empty()) run_command(cause);
    return status == "done";
  }

  void run_command(const std::string& cause) const {
    auto variables = environment::of_process();
    variables.set("STINT_SICK_HOST", host_);
    variables.set("STINT_SICK_NODE", node_);
    variables.set("STINT_SICK_REASON", cause);
    or_warn([&] {
      const auto run = run_program({"/bin/sh", "-c", rules_.on_quarantine}, seconds{30}, variables);
      // The command itself is not logged, since it may hold a token.
      on_event_(about_self("action", {{"command", "--on-quarantine"},
                                      {"status", run.failure.empty() ? "done" : run.failure},
                                      {"output", run.output.substr(0, 1000)},
                                      {"evidence", cause}}));
    });
  }

  health_options rules_;
  std::string host_;
  std::string node_;
  run_markers markers_;
  quarantine quarantine_{markers_};
  domain_findings domain_;
  event_sink on_event_;
  std::atomic<std::int64_t> generation_ = 0;
  std::atomic<int> rank_ = -1;
  std::atomic<remedy> verdict_ = remedy::ignore;
  std::mutex mutex_;
  std::map<std::string, int> logged_;
  bool was_capped_ = false;
  bool has_noted_restart_ = false;
  mutable std::mutex cause_mutex_;
  std::string cause_;
};

}  // namespace stint::detail
