#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <condition_variable>
#include <mutex>
#include <set>
#include <sstream>
#include <variant>

#include <stint/core/detail/random.hpp>
#include <stint/metrics/detail/event_files.hpp>
#include <stint/metrics/event_log.hpp>
#include <stint/store/open.hpp>

namespace stint {

namespace detail {

inline std::set<version> recent_steps(const any_store& run,
                                      std::optional<std::int64_t> generation) {
  std::set<version> steps;
  for_each_recent_event(run, generation, [&](const event& entry) {
    if (entry.name == "step") steps.insert(step_of(entry));
  });
  return steps;
}

inline std::optional<std::string> notice_of_control(const event& entry) {
  const auto step = step_of(entry).step;
  if (entry.name == "upgrade") {
    return fmt::format("resuming from step {} with changes: {}", step, entry.text("changes"));
  }
  if (entry.name == "command") {
    const auto refusal = entry.text("refused");
    const auto host = entry.text("host");
    auto notice = fmt::format("{}{}, ordered by {}", entry.text("name"),
                              host.empty() ? "" : " " + host, entry.text("by"));
    if (!refusal.empty()) return notice + ": refused, as " + refusal;
    if (entry.fields.contains("step")) notice += fmt::format(": step {}", step);
    return notice;
  }
  if (entry.name == "preemption" || entry.name == "departure") {
    return fmt::format("{} after step {}: {}", entry.name, step, entry.text("cause"));
  }
  if (entry.name == "dump") {
    return fmt::format("generation {} hung\n\n{}saved in {}", entry.generation,
                       entry.text("summary"), entry.text("path"));
  }
  return std::nullopt;
}

inline std::optional<std::string> notice_of_health(const event& entry) {
  const auto node = entry.text("node");
  if (entry.name == "finding") {
    const auto rank = entry.fields.contains("rank")
                          ? fmt::format("rank {:.0f}", entry.number("rank"))
                          : std::string{"a process"};
    return fmt::format("{} on {}, {}: {} ({})", rank, entry.text("host"), entry.text("check"),
                       entry.text("evidence"), entry.text("remedy"));
  }
  if (entry.name == "stint.move") {
    return fmt::format("ranks move for rank {:.0f} on {}: {}", entry.number("rank"),
                       entry.text("host"), entry.text("cause"));
  }
  if (entry.name == "stint.replay") {
    const auto host = entry.text("host");
    return fmt::format("step {:.0f} had a spike and was replayed: {} (cause: {}{})",
                       entry.number("step"), entry.text("evidence"), entry.text("cause"),
                       host.empty() ? "" : ", on " + host);
  }
  if (entry.name == "quarantine")
    return fmt::format("quarantine of {}: {}", node, entry.text("status"));
  if (entry.name == "action") {
    const auto output = entry.text("output");
    return fmt::format("`{}` for {}: {}{}{}", entry.text("command"), node, entry.text("status"),
                       output.empty() ? "" : ": ", output);
  }
  return notice_of_control(entry);
}

}  // namespace detail

/// The queue of events and the file that they go to. The writing thread shares its ownership.
class event_log::appender {
 public:
  explicit appender(any_store run) : run_{std::move(run)} {
    if (!detail::scheme_of(run_.locate("")).empty()) pages_.emplace<detail::event_pages>();
  }

  /// Whether a `write_queued` has to be scheduled.
  bool enqueue(event entry) {
    const std::scoped_lock lock{mutex_};
    urgent_ = urgent_ || entry.name != "step" || queued_.size() >= most_gathered;
    if (urgent_) expedited_.notify_one();
    if (queued_.size() < most_queued) queued_.push_back(std::move(entry));
    return !std::exchange(scheduled_, true);
  }

  void expedite() {
    const std::scoped_lock lock{mutex_};
    urgent_ = true;
    expedited_.notify_one();
  }

  void write_queued() {
    std::unique_lock lock{mutex_};
    if (std::holds_alternative<detail::event_pages>(pages_))
      expedited_.wait_for(lock, std::chrono::seconds{1}, [&] { return urgent_; });
    const auto batch = std::exchange(queued_, {});
    scheduled_ = urgent_ = false;
    lock.unlock();
    write(batch);
  }

  void write_missing(std::vector<event> steps) try {
    const auto logged = detail::recent_steps(run_, steps.front().generation);
    std::erase_if(steps, [&](const event& each) { return logged.contains(detail::step_of(each)); });
    write(steps);
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): a gap is better than a repeat.
  }

 private:
  static constexpr std::size_t most_queued = 100'000;
  /// Well within the steps that other ranks can make up for if this one dies.
  static constexpr std::size_t most_gathered = 64;

  /// The file follows the newest generation, so that names sort roughly by time.
  void write(const std::vector<event>& batch) {
    if (batch.empty()) return;
    if (detail::elapsed_since(written_) > detail::longest_silence(has_steps_)) {
      std::visit([](auto& pages) { pages.end_page(); }, pages_);
      has_steps_ = false;
    }
    std::string lines;
    for (const auto& each : batch) {
      lines += detail::event_line(each);
      generation_ = std::max(generation_, each.generation);
      has_steps_ = has_steps_ || each.name == "step";
    }
    const auto stem = fmt::format("events/{:08}-{}", generation_, writer_);
    std::visit([&](auto& pages) { pages.add(run_, stem, lines); }, pages_);
    written_ = detail::clock::now();
  }

  any_store run_;
  std::string writer_ = detail::random_token();
  std::int64_t generation_ = 0;
  detail::instant written_ = detail::clock::now();
  bool has_steps_ = false;
  std::variant<detail::appended_pages, detail::event_pages> pages_;
  std::mutex mutex_;
  std::condition_variable expedited_;
  std::vector<event> queued_;
  bool scheduled_ = false;
  bool urgent_ = false;
};

event_log::event_log(any_store run) : appender_{std::make_shared<appender>(std::move(run))} {}

void event_log::record(event entry) {
  if (appender_->enqueue(std::move(entry))) thread_.post([to = appender_] { to->write_queued(); });
}

void detail::record_missing(event_log& log, std::vector<event> steps) {
  if (steps.empty()) return;
  log.thread_.post([to = log.appender_, steps = std::move(steps)] { to->write_missing(steps); });
}

bool event_log::flush(seconds timeout) const {
  appender_->expedite();
  return thread_.drain(timeout);
}

event_history read_events(const any_store& run) {
  event_history history;
  std::multimap<double, event> by_time;
  for (const auto& name : run.list("events")) {
    if (!name.ends_with(".jsonl")) continue;
    std::istringstream lines{detail::read_text(run, "events/" + name).value_or("")};
    int number = 1;
    for (std::string line; std::getline(lines, line); ++number) {
      if (auto entry = detail::parse_event(line)) {
        by_time.emplace(entry->time, std::move(*entry));
      } else if (!detail::is_blank_line(line)) {
        history.unreadable.push_back(fmt::format("{}:{}", run.locate("events/" + name), number));
      }
    }
  }
  history.events.reserve(by_time.size());
  for (auto& each : by_time) history.events.push_back(std::move(each.second));
  return history;
}

std::optional<version> detail::last_logged_step(const any_store& run) {
  const auto steps = detail::recent_steps(run, std::nullopt);
  return steps.empty() ? std::nullopt : std::optional{*steps.rbegin()};
}

std::optional<std::string> notice_of(const event& entry) {
  const auto cause = entry.text("cause");
  const auto step = detail::step_of(entry).step;
  if (const auto* culprits = entry.find<std::vector<member>>("culprits")) {
    std::string who;
    for (const auto& each : *culprits) {
      who += fmt::format("{} rank {} (pid {} on {})", who.empty() ? ":" : ",", each.rank, each.pid,
                         each.host);
    }
    return fmt::format("fault in generation {}: {}{}", entry.generation, cause, who);
  }
  if (entry.name == "restore") {
    return fmt::format("generation {}: {:g} of {:g} ranks at step {}, state from {}",
                       entry.generation, entry.number("ranks"), entry.number("wanted"), step,
                       entry.text("source"));
  }
  if (entry.name == "snapshots") {
    const auto replicas = entry.text("replicas");
    return fmt::format("snapshots take {:.1f} MiB on a host, in memory owned by {}{}",
                       entry.number("bytes_per_host") / (1 << 20), entry.text("owner"),
                       replicas == "none" ? "" : ", with copies in " + replicas);
  }
  if (entry.name == "damage") {
    const auto* what = entry.text("tier") == "snapshot" ? "a snapshot" : "the checkpoint";
    return fmt::format("skipping {} of step {}: {}", what, step, cause);
  }
  if (entry.name == "checkpoint" && entry.text("status") == "failed") {
    return fmt::format("the checkpoint of step {} failed: {}", step, cause);
  }
  // Ever more rarely, while the store stays behind.
  if (const auto missed = static_cast<std::uint64_t>(count_in(entry, "missed"));
      entry.name == "lag" && missed > 1 && std::has_single_bit(missed)) {
    return fmt::format(
        "{} saves in a row were late or failed; the newest checkpoint is {:.0f} steps behind",
        missed, entry.number("steps"));
  }
  if (entry.name == "fatal") {
    return fmt::format("process {:.0f} on {} cannot go on: {}", entry.number("pid"),
                       entry.text("host"), cause);
  }
  if (entry.name == "stint.crash") {
    const auto signal = entry.text("signal") + (cause.empty() ? "" : ", since it was " + cause);
    return fmt::format("process {:.0f} on {} {}", entry.number("pid"), entry.text("host"),
                       signal.empty()
                           ? fmt::format("exited with status {:.0f}", entry.number("status"))
                           : "was killed by " + signal);
  }
  if (entry.name == "waiting" || entry.name == "warning") return entry.name + ": " + cause;
  return detail::notice_of_health(entry);
}

}  // namespace stint
