#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <stint/core/detail/json.hpp>
#include <stint/core/detail/packing.hpp>
#include <stint/core/event.hpp>
#include <stint/elastic/detail/run_markers.hpp>

// What passes between an operator and a job.
namespace stint::detail {

enum class command_kind : std::uint8_t { save, stop, evict, roll_back };

struct command {
  command_kind kind{};
  std::uint64_t id = 0;  ///< Random. 0 for one of the program's own.
  std::string by{};
  double lease = 0;  ///< The seconds after which it expires, if it has not been begun.
  std::string host{};
  std::int64_t step = 0;
  flat_range skip{};
};

struct command_status {
  /// Only one that is `waiting` can expire. `proposed` lasts from its vote until it is reported on.
  enum class stage : std::uint8_t { waiting, proposed, under_way, done, refused, failed };

  stage now = stage::waiting;
  std::int64_t step = 0;
  std::string cause{};
};

template <class Io>
void fields(Io io, command& given) {
  io("kind", given.kind);
  io("id", given.id);
  io("by", given.by);
  io("lease", given.lease);
  io("host", given.host);
  io("step", given.step);
  io("skip", given.skip);
}

template <class Io>
void fields(Io io, command_status& status) {
  io("now", status.now);
  io("step", status.step);
  io("cause", status.cause);
}

/// The reply of a job that has left the commands component out.
inline std::string refuse_command(std::string_view /*request*/) {
  return pack(
      command_status{command_status::stage::refused, 0, "the job has no commands component"});
}

inline event command_event(const char* name, const command& given, std::int64_t generation,
                           std::int64_t step = -1) {
  event news{"command", generation, {{"name", name}, {"by", given.by}}};
  if (step >= 0) news.fields["step"] = step;
  if (!given.host.empty()) news.fields["host"] = given.host;
  if (given.skip.begin < given.skip.end) {
    news.fields["skip_begin"] = given.skip.begin;
    news.fields["skip_end"] = given.skip.end;
  }
  return news;
}

/// The marker that has the step at which a command was done, for a sender that asks only after the
/// process that did it has gone.
inline std::string receipt_marker(const command& given) {
  return fmt::format("done/{:016x}", given.id);
}

/// The marker that says that this generation's finish does not complete the job.
inline std::string preemption_marker(std::int64_t generation) {
  return fmt::format("preempted/{}", generation);
}

/// Release 0.1 spelt that marker with a hyphen.
inline bool was_preempted(const run_markers& markers, std::int64_t generation) {
  return markers.has(preemption_marker(generation)) ||
         markers.has(fmt::format("preempted-{}", generation));
}

class generation_state;

/// What a generation asks of the commands component, for the program's own rollbacks.
class rollback_service {
 public:
  virtual ~rollback_service() = default;

  /// Gives the refusal, if it changed nothing. Otherwise the generation has ended.
  virtual std::string roll_back(generation_state& gen, std::int64_t step, flat_range skip) = 0;
};

/// Holds operators' commands until the training thread comes to a commit. Any thread may call.
class command_queue {
 public:
  using stage = command_status::stage;

  /// Submitting a command again only asks how it stands, and renews its lease.
  command_status submit(const command& given) {
    const std::scoped_lock lock{mutex_};
    auto* known = find(given.id);
    if (known == nullptr) {
      if (entries_.size() == remembered) entries_.pop_front();
      known = &entries_.emplace_back(entry{given});
    }
    known->expires = deadline_after(seconds{given.lease});
    known->is_delivered = true;
    delivered_.notify_all();
    return known->status;
  }

  /// Waits until the sender has the last status, or it would give the command to another process.
  void await_delivery(std::uint64_t id) {
    std::unique_lock lock{mutex_};
    delivered_.wait_for(lock, seconds{1},
                        [&] { return find(id) == nullptr || find(id)->is_delivered; });
  }

  bool knows(std::uint64_t id) {
    const std::scoped_lock lock{mutex_};
    return find(id) != nullptr;
  }

  /// For the next vote. One that the last vote has passed over waits again.
  std::optional<command> propose() {
    const std::scoped_lock lock{mutex_};
    put_back(stage::proposed);
    for (auto& each : entries_) {
      if (each.status.now != stage::waiting || clock::now() >= each.expires) continue;
      each.status.now = stage::proposed;
      return each.given;
    }
    return std::nullopt;
  }

  /// A command that was submitted elsewhere is ignored.
  void report(std::uint64_t id, command_status status) {
    const std::scoped_lock lock{mutex_};
    if (auto* known = find(id)) *known = {known->given, known->expires, std::move(status)};
  }

  /// What a generation's end has cut short is done again.
  void reopen() {
    const std::scoped_lock lock{mutex_};
    put_back(stage::proposed);
    put_back(stage::under_way);
  }

 private:
  static constexpr std::size_t remembered = 64;

  struct entry {
    command given;
    instant expires{};
    command_status status{};
    bool is_delivered = false;
  };

  entry* find(std::uint64_t id) {
    const auto found = std::ranges::find(entries_, id, [](auto& each) { return each.given.id; });
    return found != entries_.end() ? &*found : nullptr;
  }

  void put_back(stage from) {
    for (auto& each : entries_) {
      if (each.status.now == from) each.status = {};
    }
  }

  std::mutex mutex_;
  std::condition_variable delivered_;
  std::list<entry> entries_;
};

}  // namespace stint::detail
