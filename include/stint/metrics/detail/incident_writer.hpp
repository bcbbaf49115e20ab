#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/text.hpp>
#include <stint/metrics/event_log.hpp>
#include <stint/metrics/event_queries.hpp>
#include <stint/metrics/incident.hpp>
#include <stint/metrics/run_summary.hpp>

namespace stint::detail {

/// Puts the events of one incident into words for the person who has to deal with it.
class incident_writer {
 public:
  /// Whether a node was let out of quarantine after that time.
  using release_query = std::function<bool(const std::string& node, double since)>;

  explicit incident_writer(release_query is_released) : is_released_{std::move(is_released)} {}

  /// The events come in order of time, but for crashes.
  void add(const event& entry, const std::string& sentence) {
    using handler = void (incident_writer::*)(const event&);
    static const std::map<std::string, handler> handlers{
        {"action", &incident_writer::add_action},
        {"admission", &incident_writer::add_refusal},
        {"checkpoint", &incident_writer::add_failed_save},
        {"command", &incident_writer::add_command},
        {"damage", &incident_writer::add_damage},
        {"departure", &incident_writer::add_departure},
        {"dump", &incident_writer::add_dump},
        {"fatal", &incident_writer::add_fatal},
        {"fault", &incident_writer::add_fault},
        {"finding", &incident_writer::add_finding},
        {"lag", &incident_writer::add_failed_save},
        {"preemption", &incident_writer::add_preemption},
        {"quarantine", &incident_writer::add_quarantine},
        {"stint.crash", &incident_writer::add_crash}};
    if (told_.kind.empty() || entry.time < told_.time) told_.time = entry.time;
    sentence_ = sentence.substr(0, sentence.find('\n'));
    const auto found = handlers.find(entry.name);
    if (found != handlers.end()) return (this->*found->second)(entry);
    report(entry, weight::other, sentence_);
  }

  /// The findings that explain the slowdown may be added before it or after.
  void add(const slowdown& slow, bool goes_on) {
    const auto times = fmt::format("{:.3g} s a step, against {:.3g} s at the best sustained pace",
                                   (slow.ideal_seconds + slow.lost_seconds) / slow.steps,
                                   slow.ideal_seconds / slow.steps);
    const auto [sign, advice] = explain(slow);
    headline({"slow_steps", slow.generation}, weight::slowdown,
             fmt::format("steps {} to {} were slow, by {:.0f}%", slow.first_step, slow.last_step,
                         100 * slow.lost_seconds / std::max(slow.ideal_seconds, 1e-9)));
    told_.time = slow.begin;
    told_.lost = slow.lost;
    told_.lost_seconds = slow.lost_seconds;
    put(told_.hosts, slow.host);
    put(told_.evidence, times);
    put(told_.evidence, sign);
    if (goes_on) put(told_.to_do, "The job is still slow. " + advice);
  }

  incident finish() {
    std::erase(told_.evidence, told_.what);
    if (const auto more = left_out_[&told_.hosts].size(); more > 0)
      told_.evidence.push_back(fmt::format("{} more hosts are affected", more));
    for (auto* lines : {&told_.evidence, &told_.actions, &told_.to_do}) {
      if (const auto more = left_out_[lines].size(); more > 0)
        lines->push_back(fmt::format("and {} more", more));
    }
    return std::move(told_);
  }

 private:
  static constexpr std::size_t most_lines = 8;

  /// Which event says what has happened: the first of the greatest weight.
  enum class weight : std::uint8_t { none, other, departure, fault, cause, slowdown };

  /// What shows that a slowdown has its cause, and what to do about that.
  static std::pair<std::string, std::string> explain(const slowdown& slow) {
    if (slow.cause == "link") {
      return {"the excess is in communication, while the ranks compute as fast as before",
              "Look at the links' error counters, and for other traffic on the fabric."};
    }
    if (slow.cause == "data") {
      return {"the ranks wait for the slowest, which is another from step to step",
              "Even out the ranks' shares of each batch."};
    }
    if (slow.cause != "rank") {
      return {
          "no rank or link stands out",
          "Look for what all hosts share: power caps, cooling, saves, or the program's own work."};
    }
    const auto who = slow.rank ? fmt::format("rank {}", *slow.rank) : std::string{"some ranks"};
    if (slow.host.empty())
      return {"the others wait for " + who, "Look for a straggler among the findings."};
    return {fmt::format("the others wait for {} on {}", who, slow.host),
            "If the program gives that rank no further work: stint ctl DIR evict " +
                as_shell_word(slow.host)};
  }

  /// A person may paste the commands of an incident into a shell.
  static std::string as_shell_word(const std::string& name) {
    const auto is_plain = [](char each) {
      return is_alphanumeric(each) || contains("._-", {&each, 1});
    };
    if (std::ranges::all_of(name, is_plain)) return name;
    std::string word = "'";
    for (const char each : name)
      word += each == '\'' ? std::string{R"('\'')"} : std::string(1, each);
    return word + "'";
  }

  void put(std::vector<std::string>& lines, const std::string& line) {
    if (line.empty() || std::ranges::count(lines, line) > 0) return;
    if (lines.size() < most_lines) return lines.push_back(line);
    left_out_[&lines].insert(line);
  }

  bool headline(const event& entry, weight importance, const std::string& what) {
    if (importance <= weight_) return false;
    weight_ = importance;
    told_.kind = entry.name;
    told_.generation = entry.generation;
    told_.what = what;
    return true;
  }

  /// The sentence says what has happened, or is evidence if a weightier one does.
  void report(const event& entry, weight importance, const std::string& sentence) {
    headline(entry, importance, sentence);
    put(told_.evidence, sentence);
  }

  void add_fault(const event& entry) {
    std::vector<std::string> names;
    const auto* culprits = entry.find<std::vector<member>>("culprits");
    for (const auto& each : culprits != nullptr ? *culprits : std::vector<member>{}) {
      put(told_.hosts, each.host);
      if (names.size() < 4) names.push_back(fmt::format("rank {} (pid {})", each.rank, each.pid));
    }
    auto what = entry.text("cause") + (names.empty() ? "" : ": " + joined_by(", ", names));
    if (const auto more = count_in(entry, "culprit_count") - std::ssize(names); more > 0)
      what += fmt::format(" and {} more", more);
    report(entry, weight::fault, what);
    if (const auto sign = entry.text("first_sign"); !sign.empty())
      put(told_.evidence, "the first sign: " + sign);
    if (entry.text("cause") == "process went silent")
      put(told_.to_do, "Check that the host is up and can be reached.");
  }

  void add_crash(const event& entry) {
    report(entry, weight::other, sentence_);
    put(told_.hosts, entry.text("host"));
    const auto path = entry.text("path");
    if (!path.empty()) put(told_.evidence, "its record is " + path);
    if (entry.text("cause") == "frozen") {
      put(told_.to_do,
          "Find out what stopped it: a signal, a debugger, or a call that hung in the kernel.");
    } else if (entry.text("signal") == "SIGKILL") {
      put(told_.to_do,
          "If nobody has killed it, look for a lack of memory in the host's kernel log.");
    } else if (!path.empty()) {
      put(told_.to_do, entry.text("kept") == "host"
                           ? "Read the record on that host, and mend the cause."
                           : "Read the record with `stint crashes DIR`, and mend the cause.");
    }
  }

  void add_dump(const event& entry) {
    headline(entry, weight::other, sentence_);
    const auto summary = entry.text("summary");
    put(told_.evidence, summary.substr(0, summary.find('\n')));
    put(told_.actions, "took a dump of every rank");
    put(told_.to_do, "See where it hung, in " + entry.text("path") + "/summary.txt");
  }

  void add_fatal(const event& entry) {
    put(told_.hosts, entry.text("host"));
    report(entry, weight::other, sentence_);
  }

  void add_finding(const event& entry) {
    const auto host = entry.text("host");
    const auto peer = entry.text("peer");
    const auto remedy = entry.text("remedy");
    const auto check = entry.text("check");
    const auto where = peer.empty() ? "on " + host : fmt::format("between {} and {}", host, peer);
    const auto rank =
        entry.fields.contains("rank") ? fmt::format(", rank {}", count_in(entry, "rank")) : "";
    headline(entry, weight::cause, fmt::format("the check '{}' has failed {}", check, where));
    put(told_.hosts, host);
    put(told_.hosts, peer);
    put(told_.evidence, fmt::format("{} {}{}: {}", check, where, rank, entry.text("evidence")));
    if (remedy == "ignore") put(told_.actions, "logged the finding, and evicted nobody");
    if (remedy == "restart") put(told_.actions, "restarted the process on " + host);
    if (remedy == "evict") put(told_.actions, "decided to evict " + host);
    if (!peer.empty()) {
      put(told_.to_do, fmt::format("Have the path {} checked.", where));
    } else if (remedy == "ignore") {
      put(told_.to_do, "If this goes on: stint ctl DIR evict " + as_shell_word(host));
    }
  }

  void add_quarantine(const event& entry) {
    const auto node = entry.text("node");
    const auto status = entry.text("status");
    put(told_.hosts, entry.text("host"));
    if (headline(entry, weight::other, sentence_)) put(told_.evidence, entry.text("evidence"));
    if (status == "done") return add_quarantined(node, entry.time);
    put(told_.actions,
        fmt::format("left {} out of quarantine, since {}", node,
                    status == "capped" ? "too many hosts are there" : "the store has failed"));
    put(told_.to_do, "Decide whether to take it out: stint ctl DIR evict " + as_shell_word(node));
  }

  void add_quarantined(const std::string& node, double time) {
    put(told_.actions, fmt::format("put {} in quarantine", node));
    if (is_released_(node, time)) return;
    put(told_.to_do, "Once the node is sound: stint ctl DIR unquarantine " + as_shell_word(node));
  }

  void add_action(const event& entry) {
    headline(entry, weight::other, sentence_);
    put(told_.actions, "ran " + sentence_);
    if (entry.text("status") != "done")
      put(told_.to_do, fmt::format("Take {} out of the cluster's service.", entry.text("node")));
  }

  void add_refusal(const event& entry) {
    const auto host = entry.text("host");
    headline(entry, weight::cause, host + " has failed its checks");
    put(told_.hosts, host);
    put(told_.evidence, entry.text("evidence"));
    put(told_.actions, "kept the process out of the job");
    put(told_.to_do, "After a repair, try the host with `stint check`.");
  }

  void add_command(const event& entry) {
    report(entry, weight::cause, sentence_);
    put(told_.hosts, entry.text("host"));
    if (entry.text("name") == "evict" && entry.text("refused").empty())
      add_quarantined(entry.text("host"), entry.time);
  }

  void add_departure(const event& entry) {
    headline(entry, weight::departure, sentence_);
    put(told_.actions, fmt::format("had the ranks that leave hand over their state, after step {}",
                                   count_in(entry, "step")));
  }

  void add_preemption(const event& entry) {
    headline(entry, weight::departure, sentence_);
    put(told_.actions, fmt::format("stopped all ranks after step {}", count_in(entry, "step")));
  }

  void add_damage(const event& entry) {
    const bool is_snapshot = entry.text("tier") == "snapshot";
    headline(entry, weight::other,
             fmt::format("{} of step {} is damaged", is_snapshot ? "a snapshot" : "the checkpoint",
                         count_in(entry, "step")));
    put(told_.evidence, entry.text("cause"));
    put(told_.actions, "passed it over");
    put(told_.to_do, is_snapshot ? "If this comes again, have the hosts' memory tested."
                                 : "Try the other checkpoints with `stint checkpoint verify`.");
  }

  void add_failed_save(const event& entry) {
    report(entry, weight::other, sentence_);
    put(told_.actions, "trained on, to try again at the next save");
    put(told_.to_do,
        "Unless `stint status` shows a later checkpoint, see to the store's space and speed.");
  }

  release_query is_released_;
  incident told_;
  weight weight_ = weight::none;
  std::string sentence_;  ///< The first line that `notice_of` has for the event in hand.
  std::map<const void*, std::set<std::string>> left_out_;  ///< By the list that was full.
};

}  // namespace stint::detail
