#pragma once

#include <cstdint>
#include <string>

namespace stint {

enum class remedy : std::uint8_t {
  ignore,   ///< The finding is only logged.
  restart,  ///< The process hands its state over, and exits to be replaced.
  evict,    ///< So do all on its host, which is put in quarantine.
};

/// A sign that this process or its host is sick.
struct finding {
  std::string check{};
  std::string evidence{};
  remedy advice = remedy::ignore;
  /// How often findings have restarted a process on this node, in this run. The job fills it in.
  int earlier_restarts = 0;
};

/// Follows the advice, but a node gets only two restarts.
inline remedy default_policy(const finding& sign) {
  return sign.advice == remedy::restart && sign.earlier_restarts >= 2 ? remedy::evict : sign.advice;
}

}  // namespace stint
