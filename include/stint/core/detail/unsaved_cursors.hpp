#pragma once

#include <cstdint>

namespace stint::detail {

/// Lets a job notice a sampler that the training loop uses but has not added to its state. Nothing
/// else connects the two, so each thread keeps a count of its commits for samplers to look at.
struct unsaved_cursors {
  std::int64_t commits = 0;
  /// The last value of `commits` at which such a sampler gave a batch in two steps running.
  std::int64_t last_seen = -1;

  static unsaved_cursors& of_this_thread() {
    static thread_local constinit unsaved_cursors mine;
    return mine;
  }
};

}  // namespace stint::detail
