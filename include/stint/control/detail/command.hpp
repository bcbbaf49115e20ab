#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>

#include <stint/core/detail/json.hpp>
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
  return fmt::format("done-{:016x}", given.id);
}

/// The marker that says that this generation's finish does not complete the job.
inline std::string preemption_marker(std::int64_t generation) {
  return fmt::format("preempted-{}", generation);
}

class generation_state;

/// What a generation asks of the commands component, for the program's own rollbacks.
class rollback_service {
 public:
  virtual ~rollback_service() = default;

  /// Gives the refusal, if it changed nothing. Otherwise the generation has ended.
  virtual std::string roll_back(generation_state& gen, std::int64_t step, flat_range skip) = 0;
};

}  // namespace stint::detail
