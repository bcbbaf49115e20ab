#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include <stint/core/event.hpp>

namespace stint::detail {

/// Puts a run's events on the clock of its first coordinator.
///
/// A step says how long after its restore it came, and a restore how long after an earlier one,
/// both by a steady clock. So wall clocks matter only across a gap that no process has lived
/// through.
class clock_aligner {
 public:
  explicit clock_aligner(const std::vector<event>& events) {
    std::set<std::tuple<double, std::int64_t, std::string_view, double>> seen;  // In a copied file.
    for (const auto& news : events) {
      const bool may_repeat = news.name == "step" || news.name == "generation" ||
                              news.name == "restore" || news.name == "fault" ||
                              news.name == "finish";
      if (may_repeat &&
          !seen.emplace(news.time, news.generation, news.name, news.number("step")).second)
        continue;
      auto& term = terms_[news.generation];
      term.events.push_back(&news);
      if (news.name == "generation") term.opening = &news;
      if (news.name == "restore") term.restore = &news;
    }
    for (auto& [number, term] : terms_) anchor(term);
  }

  std::multimap<double, const event*> events() const {
    std::multimap<double, const event*> all;
    for (auto term = terms_.begin(); term != terms_.end(); ++term) {
      const auto next = std::next(term);
      const auto* successor =
          next != terms_.end() && next->second.opening ? &next->second : nullptr;
      // Of two at one time, the first to be added comes first.
      if (const auto* opening = term->second.opening) all.emplace(term->second.opened(), opening);
      for (const auto* news : term->second.events) {
        if (news == term->second.opening) continue;
        all.emplace(time_of(*news, term->second, successor), news);
      }
    }
    return all;
  }

 private:
  struct generation_log {
    std::vector<const event*> events;
    const event* opening = nullptr;
    const event* restore = nullptr;
    double offset = 0;  ///< To be added to its coordinator's clock.

    double opened() const {
      const bool is_timed = restore != nullptr && restore->fields.contains("seated_s");
      return is_timed || opening == nullptr ? restored() - restore->number("seated_s")
                                            : opening->time + offset;
    }

    double restored() const { return restore->time + offset; }
  };

  static constexpr double never = std::numeric_limits<double>::lowest();

  /// Ranks end a restore at slightly different moments, so clocks that nearly agree are more exact.
  static double better_of(double by_clock, double by_spans) {
    return std::abs(by_clock - by_spans) < 0.25 ? by_clock : by_spans;
  }

  void anchor(generation_log& term) {
    const auto* first = term.opening ? term.opening : term.restore;
    const auto host = first ? first->text("host") : "";
    term.offset = offset_of(host).value_or(last_ ? last_->offset : 0);
    if (first == nullptr) return;
    if (const auto restored = time_by_link(term)) {
      term.offset = better_of(term.restored(), *restored) - term.restore->time;
    } else {
      // Nothing but the wall clocks tells of the gap, and it cannot be negative.
      if (!offset_of(host)) term.offset = 0;
      term.offset += std::max(0.0, earliest_start_of(term) - term.opened());
    }
    offsets_[host] = term.offset;
    last_ = &term;
  }

  std::optional<double> offset_of(const std::string& host) const {
    const auto known = offsets_.find(host);
    return known != offsets_.end() ? std::optional{known->second} : std::nullopt;
  }

  std::optional<double> time_by_link(const generation_log& term) const {
    if (term.restore == nullptr) return std::nullopt;
    const auto* number = term.restore->find<std::int64_t>("previous");
    if (number == nullptr || *number >= term.restore->generation) return std::nullopt;
    const auto previous = terms_.find(*number);
    if (previous == terms_.end() || previous->second.restore == nullptr) return std::nullopt;
    return previous->second.restored() + term.restore->number("since_previous_s");
  }

  /// A frozen coordinator can log one step late, so the last counts only once it is known to be
  /// done.
  double earliest_start_of(const generation_log& term) const {
    if (last_ == nullptr) return never;
    double end = last_->restore ? last_->restored() : last_->opened();
    std::map<double, double> step_times;
    for (const auto* news : last_->events) {
      const double time = time_of(*news, *last_, nullptr);
      if (news->name == "finish") end = std::max(end, time);
      if (news->name != "step") continue;
      auto& earliest = step_times.try_emplace(news->number("step"), time).first->second;
      earliest = std::min(earliest, time);
    }
    const double resumed = term.restore ? term.restore->number("step") : 0;
    for (const auto& [step, time] : step_times) {
      if (step <= resumed || step < step_times.rbegin()->first) end = std::max(end, time);
    }
    return end;
  }

  double time_of(const event& news, const generation_log& term,
                 const generation_log* successor) const {
    if (&news == term.opening) return term.opened();
    if (&news == term.restore) return term.restored();
    if (term.restore != nullptr && news.fields.contains("elapsed_s") &&
        (news.name == "step" || news.name == "finish")) {
      return better_of(news.time + term.offset, term.restored() + news.number("elapsed_s"));
    }
    // The next generation's coordinator reports a fault, just before it begins.
    if (news.name == "fault" && successor) {
      return successor->opened() - std::max(0.0, successor->opening->time - news.time);
    }
    const auto host = news.text("host");
    const double time =
        news.time + (host.empty() ? term.offset : offset_of(host).value_or(term.offset));
    return news.name == "command" && term.restore ? std::max(time, term.restored()) : time;
  }

  std::map<std::int64_t, generation_log> terms_;
  std::map<std::string, double> offsets_;
  const generation_log* last_ = nullptr;
};

}  // namespace stint::detail
