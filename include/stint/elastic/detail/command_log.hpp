#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/policy/rollback.hpp>
#include <stint/control/detail/command_queue.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/core/event.hpp>

namespace stint::detail {

/// The orders and the verdicts that outlast a job, as small objects in the rendezvous. One listing
/// tells a generation all of them, so it needs the checkpoints' store only after a rollback.
class command_log {
 public:
  static constexpr const char* cross_checks = "cross-checked";

  explicit command_log(any_store rendezvous) : store_{std::move(rendezvous)} {}

  const any_store& rendezvous() const { return store_; }
  std::vector<std::string> entries() const { return store_.list(folder); }

  static std::string quarantine_of(const std::string& host) {
    return escaped("quarantine-" + host);
  }

  /// It holds for the replacements of that launch's processes, and not for a later launch.
  static std::string stop_of(const std::string& launch) { return escaped("stop-" + launch); }

  static std::string rollback_after(const history& known) {
    return fmt::format("rollback-{:06}", known.files + 1);
  }

  /// Replicas or a cross-check have disagreed in that generation, and last agreed after that step.
  struct damage {
    std::int64_t generation = 0;
    std::int64_t last_good_step = 0;
  };

  /// The worst that no rollback has dealt with.
  static std::optional<damage> damage_in(const std::vector<std::string>& entries,
                                         const history& known) {
    std::optional<damage> worst;
    for (const auto& each : entries) {
      damage found;
      std::istringstream parts{each.starts_with("damage-") ? each.substr(7) : ""};
      if (!(parts >> found.generation).ignore() || !(parts >> found.last_good_step)) continue;
      if (found.generation <= known.last_generation()) continue;
      if (!worst || found.last_good_step < worst->last_good_step) worst = found;
    }
    return worst;
  }

  void note(damage found) const {
    add(fmt::format("damage-{}-{}", found.generation, found.last_good_step));
  }

  /// The job has had to repeat steps since a checkpoint.
  void note_loss(std::int64_t generation) const { add(fmt::format("loss-{}", generation)); }
  int losses() const { return count("loss-"); }

  /// All of a node's processes in one generation count as one.
  void note_restart(const std::string& node, std::int64_t generation) const {
    add(restarts_of(node) + (generation > 0 ? std::to_string(generation) : random_token()));
  }

  /// The generations in which that node has had one.
  std::set<std::string> restarts_at(const std::string& node) const {
    const auto start = restarts_of(node);
    std::set<std::string> generations;
    for (const auto& each : entries()) {
      if (each.starts_with(start)) generations.insert(each.substr(start.size()));
    }
    return generations;
  }

  void note_cross_checks() const { add(cross_checks); }

  /// That generation's finish does not complete the job.
  void note_preemption(std::int64_t generation) const { add(preemption_of(generation)); }
  bool was_preempted(std::int64_t generation) const { return has(preemption_of(generation)); }

  /// As they are spelt in the book.
  std::vector<std::string> quarantined() const {
    std::vector<std::string> names;
    for (const auto& each : entries()) {
      if (each.starts_with(quarantine_of("")))
        names.push_back(each.substr(quarantine_of("").size()));
    }
    return names;
  }

  bool is_quarantined(const std::string& host) const { return has(quarantine_of(host)); }

  /// False if it was in quarantine already.
  bool quarantine(const std::string& host) const { return add(quarantine_of(host)); }

  /// The same, but it counts for `found_sick_within`.
  bool quarantine_as_sick(const std::string& node) const {
    return store_.create(key_below(folder, quarantine_of(node)),
                         bytes_of(std::to_string(unix_time())));
  }

  int found_sick_within(seconds age) const {
    return static_cast<int>(std::ranges::count_if(entries(), [&](const std::string& each) {
      if (!each.starts_with(quarantine_of(""))) return false;
      const auto time = read_text(store_, key_below(folder, each)).value_or("");
      return std::strtod(time.c_str(), nullptr) > unix_time() - age.count();
    }));
  }

  void stop(const std::string& launch) const { add(stop_of(launch)); }

  void note_done(std::uint64_t order_id, std::int64_t step) const {
    store_.create(receipt_of(order_id), bytes_of(std::to_string(step)));
  }

  std::optional<std::int64_t> step_when_done(std::uint64_t order_id) const {
    const auto text = read_text(store_, receipt_of(order_id));
    if (!text) return std::nullopt;
    std::int64_t step = 0;
    std::from_chars(text->data(), text->data() + text->size(), step);
    if (std::to_string(step) == *text) return step;
    throw damage_error{fmt::format("the order was carried out, but its receipt, {}, is damaged",
                                   store_.locate(receipt_of(order_id)))};
  }

  void release(const std::string& host) const {
    store_.remove(key_below(folder, quarantine_of(host)));
  }

  /// The entry comes first: one without its turning point only costs a look at the history.
  void record_rollback(const any_store& checkpoints, history& past, rollback_point point) const {
    add(rollback_after(past));
    past.add(checkpoints, std::move(point));
  }

  /// Any text, as part of an object's name.
  static std::string escaped(const std::string& text) {
    std::string name;
    for (const char c : text) {
      const auto code = static_cast<unsigned char>(c);
      const bool is_plain = std::isalnum(code) != 0 || c == '-' || c == '.' || c == '_';
      name += is_plain ? std::string{c} : fmt::format("={:02x}", code);
    }
    return name;
  }

 private:
  static constexpr const char* folder = "orders";

  bool add(const std::string& entry) const { return store_.create(key_below(folder, entry), {}); }
  bool has(const std::string& entry) const {
    return store_.size(key_below(folder, entry)).has_value();
  }

  int count(const std::string& start) const {
    return static_cast<int>(std::ranges::count_if(
        entries(), [&](const auto& each) { return each.starts_with(start); }));
  }

  static std::string restarts_of(const std::string& node) {
    return escaped("restart-" + node + "@");
  }
  static std::string receipt_of(std::uint64_t order_id) {
    return key_below(folder, fmt::format("done-{:016x}", order_id));
  }
  static std::string preemption_of(std::int64_t generation) {
    return fmt::format("preempted-{}", generation);
  }

  any_store store_;
};

inline event command_event(const char* name, const order& wish, std::int64_t generation,
                           std::int64_t step) {
  event news{"command", generation, {{"name", name}, {"by", wish.by}}};
  if (step >= 0) news.fields["step"] = step;
  if (!wish.host.empty()) news.fields["host"] = wish.host;
  if (wish.skip.begin < wish.skip.end) {
    news.fields["skip_begin"] = wish.skip.begin;
    news.fields["skip_end"] = wish.skip.end;
  }
  return news;
}

}  // namespace stint::detail
