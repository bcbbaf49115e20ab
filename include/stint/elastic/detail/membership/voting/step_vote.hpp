#pragma once

#include <string>

#include <stint/elastic/detail/membership/voting/vote_set.hpp>

namespace stint::detail {

/// A rank's answer in the commit vote. Answering at all means that its collectives succeeded.
struct step_vote {
  bool skip = false;
  bool save = false;
  bool writer_is_busy = false;
  bool write_has_failed = false;
  bool is_leaving = false;
  std::string order{};  ///< One that was handed to this rank.
  int bearer = 0;       ///< In an outcome, that rank.

  std::string text() const {
    return std::string{skip ? 'k' : '-', save ? 's' : '-', writer_is_busy ? 'b' : '-',
                       write_has_failed ? 'f' : '-', is_leaving ? 'l' : '-'} +
           order;
  }

  /// Each flag holds for all if it does for any. Of several orders, one is taken.
  static step_vote outcome(const vote_set& votes) {
    constexpr std::size_t flags = 5;
    step_vote agreed;
    for (const auto& [answer, ranks] : votes.answers) {
      agreed.skip = agreed.skip || answer[0] != '-';
      agreed.save = agreed.save || answer[1] != '-';
      agreed.writer_is_busy = agreed.writer_is_busy || answer[2] != '-';
      agreed.write_has_failed = agreed.write_has_failed || answer[3] != '-';
      agreed.is_leaving = agreed.is_leaving || answer[4] != '-';
      if (answer.size() == flags) continue;
      agreed.order = answer.substr(flags);
      agreed.bearer = ranks.front();
    }
    return agreed;
  }
};

}  // namespace stint::detail
