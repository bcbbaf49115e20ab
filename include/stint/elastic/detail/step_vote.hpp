#pragma once

#include <string>

#include <stint/elastic/detail/tally.hpp>

namespace stint::detail {

/// A rank's answer in the commit vote. Answering at all means that its collectives succeeded.
struct step_vote {
  bool skip = false;
  bool save = false;
  bool writer_is_busy = false;
  bool write_has_failed = false;

  std::string text() const {
    return {skip ? 'k' : '-', save ? 's' : '-', writer_is_busy ? 'b' : '-',
            write_has_failed ? 'f' : '-'};
  }

  /// Each flag holds for all if it does for any.
  static step_vote outcome(const tally& votes) {
    std::string all;
    for (const auto& each : votes.answers) all += each.first;
    const auto has = [&](char flag) { return all.find(flag) != std::string::npos; };
    return {has('k'), has('s'), has('b'), has('f')};
  }
};

}  // namespace stint::detail
