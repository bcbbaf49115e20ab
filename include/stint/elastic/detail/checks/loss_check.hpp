#pragma once

#include <fmt/core.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include <stint/core/half.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/checks/step_calls.hpp>
#include <stint/elastic/detail/roles.hpp>

namespace stint::detail {

/// Finds a loss that the program computes from an all-reduce before that is complete.
///
/// Such a loss differs between replicas, but so does one that each rank reports of its own share.
/// A trial tells them apart: in the next step, each all-reduce ends before its call returns. If the
/// losses are then the same, they may have depended on the wait. Losses with few values can also
/// agree by chance, so that has to happen in several trials, with steps between in which they
/// differ.
class loss_check {
 public:
  /// Only the first steps are checked, since a wrong log is no reason to end a long run.
  void before_vote(const generation_state& gen, const step_calls& calls, std::optional<double> loss,
                   step_vote& mine) const {
    if (has_tried_ || (gen.step() >= 16 && !calls.awaits_sums && passed_ == 0) ||
        !calls.has_summed())
      return;
    if (loss && is_finite_double(*loss) && *loss != 0)
      mine.count(topic + role_in(gen.mesh()), std::bit_cast<std::uint64_t>(std::abs(*loss)));
  }

  void after_vote(const step_vote& vote, step_calls& calls) {
    bool do_any_agree = false;
    bool do_any_differ = false;
    std::string range;
    for (const auto& [name, losses] : vote.raw().counts) {
      if (!name.starts_with(topic)) continue;
      do_any_agree = do_any_agree || losses.begin()->second > 1;
      do_any_differ = do_any_differ || losses.size() > 1;
      const auto least = std::bit_cast<double>(losses.begin()->first);
      const auto most = std::bit_cast<double>(losses.rbegin()->first);
      if (most > 1.001 * least) range = fmt::format("from {:g} to {:g}", least, most);
    }
    const bool was_trial = calls.awaits_sums;
    const bool has_passed = was_trial && do_any_agree && !do_any_differ;
    if (has_passed && ++passed_ == trials) {
      throw config_error{"the ranks report losses " + range_ +
                         " while an all-reduce is under way, and one loss once it is complete; "
                         "call the communicator's `wait` before you compute with a sum"};
    }
    has_tried_ = has_tried_ || (was_trial ? !has_passed : passed_ > 0 && range.empty());
    range_ = std::move(range);
    calls.awaits_sums = !has_tried_ && !range_.empty();
  }

 private:
  static constexpr int trials = 6;
  static constexpr const char* topic = "stint: loss";

  std::string range_;  ///< Of the last step's losses, if they differed.
  int passed_ = 0;
  bool has_tried_ = false;
};

}  // namespace stint::detail
