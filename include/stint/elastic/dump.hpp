#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <stint/core/config.hpp>

namespace stint {

struct thread_stack {
  std::string name{};
  std::vector<std::string> frames{};  ///< Functions, innermost first.
};

/// What one rank was doing when a hang or an operator caused a dump.
struct rank_dump {
  int rank = 0;
  std::string host{};
  int pid = 0;
  std::int64_t step = 0;  ///< Committed so far.
  std::string phase{};
  std::vector<std::string> collectives{};  ///< The last few on each group, oldest first.
  std::vector<thread_stack> threads{};     ///< The training thread first.
  std::string standard_error{};            ///< The last part of it.
};

/// As the rank's file in a dump has it.
STINT_INLINE std::string to_json(const rank_dump& dump);

/// Groups the ranks by their phase and their training thread's stack, the smallest group first.
STINT_INLINE std::string describe(const std::vector<rank_dump>& ranks);

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/elastic/dump.ipp>
#endif
