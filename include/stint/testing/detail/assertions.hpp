#pragma once

#include <string>

#include <stint/core/error.hpp>

namespace stint::detail {

/// How the store and communicator checks fail, without depending on a test framework.
inline void require_that(bool holds, const std::string& promise) {
  if (!holds) throw error{"a promise is broken: " + promise};
}

template <class Error, class Action>
bool throws(Action action) try {
  action();
  return false;
} catch (const Error&) {
  return true;
}

}  // namespace stint::detail
