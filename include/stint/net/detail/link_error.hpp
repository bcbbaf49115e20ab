#pragma once

#include <cerrno>

#include <stint/core/detail/posix.hpp>

namespace stint::detail {

/// A link failed without a word from the other host, so the peer may well be alive.
struct unreachable : regroup {
  using regroup::regroup;
};

/// The peer sent what no member would.
struct malformed : regroup {
  using regroup::regroup;
};

/// Throws a plain `regroup` if the error proves the peer dead, and otherwise `unreachable`.
[[noreturn]] inline void throw_link_error(int code) {
  if (code == ECONNREFUSED || code == ECONNRESET || code == EPIPE) throw regroup{errno_text(code)};
  throw unreachable{errno_text(code)};
}

}  // namespace stint::detail
