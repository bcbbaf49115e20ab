#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>

#include <stint/elastic/detail/agreements.hpp>
#include <stint/elastic/detail/builtin_component.hpp>

namespace stint::detail {

/// Tells of a job whose every step is skipped, as when its weights are no longer finite, and then
/// ends it.
struct skipped_steps {
  static constexpr std::int64_t warn_at = 16;
  static constexpr std::int64_t fail_at = 256;

  std::int64_t in_a_row = 0;

  /// Collective, at the end of each commit.
  void count(generation_state& gen, bool is_skipped) {
    in_a_row = is_skipped ? in_a_row + 1 : 0;
    if (in_a_row != warn_at && in_a_row < fail_at) return;
    const auto news =
        fmt::format("the {} steps up to step {} were all skipped, or had a loss that is not finite",
                    in_a_row, gen.step());
    if (in_a_row == warn_at) return gen.announce({"warning", 0, {{"cause", news}}});
    if (auto* checkpoints = gen.job->saves.checkpoints)
      failure_of([&] { checkpoints->save_before_giving_up(gen); });
    throw no_progress{news};
  }

  void require_any_applied(std::int64_t steps) const {
    if (in_a_row > 0 && in_a_row >= steps)
      throw no_progress{"every step of this run was skipped, or had a loss that is not finite"};
  }
};

}  // namespace stint::detail
