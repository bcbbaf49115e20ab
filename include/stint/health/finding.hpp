#pragma once

#include <cstdint>
#include <string>

namespace stint {

/// What a job does about a finding.
enum class remedy : std::uint8_t {
  ignore,   ///< The finding is only logged.
  restart,  ///< The process hands its state over, and exits to be replaced.
  evict,    ///< All processes of the host do so, and the host is put in quarantine.
};

/// Evidence that this process or its host is faulty, from the monitor or a check of the user's.
struct finding {
  std::string check{};
  std::string evidence{};
  remedy advice = remedy::ignore;
  /// How often findings have restarted a process on this node, in this run. The job fills it in.
  int earlier_restarts = 0;
  std::string peer{};  ///< For the check `link`, the host at the other end.
};

/// Follows the advice, but a node gets only two restarts.
inline remedy default_policy(const finding& found) {
  return found.advice == remedy::restart && found.earlier_restarts >= 2 ? remedy::evict
                                                                        : found.advice;
}

}  // namespace stint
