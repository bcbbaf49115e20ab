#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace stint {

/// One thing that has befallen a run, put together from the events that tell of it. Its texts quote
/// the log, so escape them before they are shown.
struct incident {
  std::string kind{};  ///< The name of its main event, or `slow_steps`.
  double time = 0;     ///< Of its first event, in Unix seconds.
  std::int64_t generation = 0;
  std::string what{};
  std::vector<std::string> hosts{};
  std::vector<std::string> evidence{};
  std::vector<std::string> actions{};  ///< What stint did.
  std::vector<std::string> to_do{};    ///< What is left for a person.

  double lost = 0;          ///< In rank-seconds, which are part of the ledger's badput.
  double lost_seconds = 0;  ///< The same, as time of the whole job.
  std::int64_t repeated_steps = 0;

  bool operator==(const incident&) const = default;
};

}  // namespace stint
