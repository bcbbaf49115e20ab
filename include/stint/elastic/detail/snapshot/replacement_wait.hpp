#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include <stint/elastic/detail/recovery/restore_attempt.hpp>

namespace stint::detail {

/// Gives missing processes time to come back with the rest of a snapshot, before a restore falls
/// back on a checkpoint. The snapshot may be in memory whose only processes are starting again.
class replacement_wait {
 public:
  /// Collective. Throws `regroup` if any comes. `has_part` says whether a part of a snapshot shows
  /// that they have something to bring. Hosts in a known outage get as long as that may take, and
  /// are waited for even if the world is full or has no such part.
  void wait(restore_attempt& restore, bool has_part) {
    auto& gen = restore.gen;
    const auto& rules = restore.job.rules;
    const auto outage = expected_outage(restore);
    const bool awaits_ranks = has_part && gen.view.size < rules.ranks;
    if (!awaits_ranks && outage <= seconds{0}) return;

    const auto longest = rules.join_timeout + outage;
    const auto section = gen.section("waiting for replacements", longest + seconds{10});
    if (!ranks_due_) ranks_due_ = deadline_after(rules.join_timeout);
    const auto outage_ends = deadline_after(outage);
    gen.announce({"waiting",
                  0,
                  {{"cause", "the missing ranks' replacements may bring the rest of a snapshot"}}});
    // They are let in as after a step. A new spare does not end the generation by itself.
    for (bool has_new_spare = false;; std::this_thread::sleep_for(seconds{0.02})) {
      step_vote mine{gen.view.rank()};
      const bool is_in_outage = clock::now() < outage_ends;
      mine.raise("outage", is_in_outage);
      mine.raise("new spare", is_in_outage && has_new_spare && gen.view.is_coordinator());
      mine.raise("overdue", !awaits_ranks || clock::now() >= *ranks_due_);
      const step_vote all{0, gen.ranks().round("replacements", mine.raw(), round_kind::step)};
      if (const auto end = gen.link->end()) throw regroup{end->cause};
      if (all.is_raised("new spare")) {
        longest_wait_ = std::max(longest_wait_, longest);
        restore.job.restarts.exempt(longest_wait_);
        throw regroup{"a new spare may bring the rest of a snapshot"};
      }
      if (all.is_raised("overdue") && !all.is_raised("outage")) return;
      has_new_spare = all.raw().spares > std::ssize(gen.view.spares);
    }
  }

 private:
  static seconds expected_outage(restore_attempt& restore) {
    if (!restore.expected_outage) return {};
    std::set<std::string> present;
    for (const auto& each : restore.gen.members()) present.insert(each.host);
    for (const auto& each : restore.gen.view.spares) present.insert(each.host);
    return seconds{from_coordinator(restore.gen.ranks(), "an outage",
                                    [&] { return restore.expected_outage(present).count(); })};
  }

  // Both last through the generations of one recovery.
  std::optional<instant> ranks_due_;
  seconds longest_wait_{};
};

}  // namespace stint::detail
