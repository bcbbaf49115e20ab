#pragma once

#include <string>

#include <stint/core/error.hpp>

namespace stint::detail {

inline void require_kept(bool is_kept, const std::string& promise) {
  if (!is_kept) throw error{"a promise is broken: " + promise};
}

template <class Error, class Action>
bool throws(Action action) try {
  action();
  return false;
} catch (const Error&) {
  return true;
}

}  // namespace stint::detail
