#pragma once

#include <functional>
#include <optional>
#include <string>

namespace stint {

/// Communication that does not go through stint, such as raw NCCL or NVSHMEM. Neither function may
/// call the generation.
struct foreign_traffic {
  std::string name;
  /// Returns or throws what is wrong, if anything. It must not block. `commit` calls it before the
  /// vote, and the watchdog every 20 ms, but never two threads at once and never after `abort`.
  std::function<std::optional<std::string>()> check{};
  /// Makes pending work end, and may block until it has. It is called once, when the generation
  /// ends, on a thread of its own and at the same time as every other abort.
  std::function<void()> abort{};
};

}  // namespace stint
