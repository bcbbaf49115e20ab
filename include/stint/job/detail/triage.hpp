#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/subprocess.hpp>
#include <stint/core/detail/within_cap.hpp>
#include <stint/health/check_result.hpp>
#include <stint/health/finding.hpp>
#include <stint/job/detail/order_book.hpp>
#include <stint/job/options.hpp>

namespace stint::detail {

/// Puts findings about this process to the policy, logs them, and does what outlasts the process.
/// Any thread may call, and may be held up by a store or by the user's command.
class triage {
 public:
  triage(const options& setup, order_book book, event_sink on_event)
      : rules_{setup.health},
        host_{setup.host},
        node_{setup.node.empty() ? setup.host : setup.node},
        book_{std::move(book)},
        on_event_{std::move(on_event)} {
    const int hosts = setup.ranks / std::max(setup.local_size, 1);
    if (rules_.max_quarantined < 0) rules_.max_quarantined = std::max(2, hosts / 10);
  }

  void follow(std::int64_t generation, int rank) {
    generation_ = generation;
    rank_ = rank;
  }

  /// The strongest that has been chosen for this process.
  remedy verdict() const { return verdict_; }

  std::string cause() const {
    const std::scoped_lock lock{cause_mutex_};
    return cause_;
  }

  /// The cap does not hold for what `is_proven`, since the job could not go on with this process.
  void handle(finding sign, bool is_proven = false) {
    const std::scoped_lock one_at_a_time{mutex_};
    auto chosen = decide(sign);
    const bool is_news = chosen > verdict_;
    if (++logged_[sign.check] > most_logged && !is_proven && (!is_news || was_capped_)) return;
    auto news = about_self("finding", {{"check", sign.check}, {"evidence", sign.evidence}});
    news.fields["remedy"] = std::array{"ignore", "restart", "evict"}.at(std::size_t(chosen));
    on_event_(news);
    if (!is_news) return;
    const auto cause = sign.check + ": " + sign.evidence;
    was_capped_ = chosen == remedy::evict && !quarantine(cause, is_proven);
    if (was_capped_ && !is_proven) return;
    if (chosen == remedy::restart) or_warn([&] { book_.note_restart(node_, generation_); });
    const std::scoped_lock lock{cause_mutex_};
    cause_ = cause;
    verdict_ = chosen;
  }

  /// Logs an admission or a refusal. Gives the failures, unless the policy ignores them all.
  std::string admit(const std::vector<check_result>& results) {
    const std::scoped_lock one_at_a_time{mutex_};
    auto news = about_self("admission", {});
    std::string failures;
    auto worst = remedy::ignore;
    for (const auto& [name, status, detail] : results) {
      news.fields["check." + name] = name_of(status) + ": " + detail;
      if (status != check_status::fail) continue;
      finding sign{name, detail, remedy::evict};
      const auto chosen = decide(sign);
      worst = std::max(worst, chosen);
      if (chosen != remedy::ignore)
        failures += fmt::format("{}{}: {}", failures.empty() ? "" : "; ", name, detail);
    }
    news.fields["status"] = failures.empty() ? "admitted" : "refused";
    if (!failures.empty()) news.fields["evidence"] = failures;
    on_event_(news);
    if (worst == remedy::evict) quarantine(failures, false);
    return failures;
  }

 private:
  static constexpr int most_logged = 20;  ///< Of each check, in one process.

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

  remedy decide(finding& sign) const {
    if (sign.advice == remedy::restart) {
      or_warn([&] { sign.earlier_restarts = book_.restarts_before(node_, generation_); });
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
  bool quarantine(const std::string& cause, bool is_proven) const {
    std::string status = "failed";
    or_warn([&] {
      bool is_first = false;
      const bool is_in =
          book_.is_quarantined(node_) ||
          change_within_cap(
              is_proven ? INT_MAX : rules_.max_quarantined,
              [&] { return book_.found_sick_within(std::chrono::days{1}); },
              [&] { is_first = book_.quarantine_as_sick(node_); }, [&] { book_.release(node_); });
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
      on_event_(about_self("action", {{"command", rules_.on_quarantine},
                                      {"status", run.failure.empty() ? "done" : run.failure},
                                      {"output", run.output.substr(0, 1000)},
                                      {"evidence", cause}}));
    });
  }

  health_options rules_;
  std::string host_;
  std::string node_;
  order_book book_;
  event_sink on_event_;
  std::atomic<std::int64_t> generation_ = 0;
  std::atomic<int> rank_ = -1;
  std::atomic<remedy> verdict_ = remedy::ignore;
  std::mutex mutex_;
  std::map<std::string, int> logged_;
  bool was_capped_ = false;
  mutable std::mutex cause_mutex_;
  std::string cause_;
};

}  // namespace stint::detail
