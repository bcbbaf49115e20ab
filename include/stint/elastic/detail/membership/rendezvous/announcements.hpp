#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include <stint/core/event.hpp>
#include <stint/elastic/detail/membership/local_view.hpp>
#include <stint/elastic/detail/membership/rendezvous/join_tracker.hpp>

// The `generation` and `fault` events, which tell the run's log of each change of members.
namespace stint::detail {

inline event generation_event(const member_list& sealed, int wanted, const std::string& host) {
  std::vector<member> members;
  members.reserve(sealed.members.size());
  event news{"generation", sealed.generation};
  double started = news.time;
  for (int rank = 0; rank < sealed.size(); ++rank) {
    members.push_back(sealed.describe(rank));
    // Other hosts have other clocks.
    if (const auto& who = sealed.at(rank).who; who.host == host) {
      started = std::min(started, who.started);
    }
  }
  news.fields["started"] = started;
  news.fields["host"] = host;
  news.fields["members"] = std::move(members);
  news.fields["coordinator_pid"] = std::int64_t{sealed.describe(sealed.coordinator).pid};
  news.fields["wanted"] = std::int64_t{wanted};
  news.fields["spares"] = static_cast<std::int64_t>(sealed.spares.size());
  if (sealed.confined > 1) news.fields["confined"] = std::int64_t{sealed.confined};
  return news;
}

/// The fault that a join phase has found. Its first sign is often a healthy rank's broken
/// collective, so the culprits are the members that did not rejoin. The first sign counts as the
/// cause only if nobody is missing.
inline std::optional<event> fault_event(const join_tracker& tracker, const fault& first_sign,
                                        const job_shape& shape) {
  const auto& previous = tracker.previous();
  const auto missing = tracker.missing_ranks();
  if (missing.empty() && first_sign.kind == fault_kind::none) return std::nullopt;
  if (shape.restart_processes) return std::nullopt;  // They have all left, and have said why.

  std::vector<member> culprits;
  auto worst = peer_state::dead;
  for (const auto& [rank, state] : missing) {
    culprits.push_back(previous.describe(rank));
    worst = std::min(worst, state);
  }
  event news{"fault", previous.generation};
  if (tracker.survivors() == 0) {
    news.fields["cause"] = "the whole job was lost";
  } else if (culprits.empty()) {
    news.fields["cause"] = first_sign.cause;
  } else {
    constexpr std::array causes{"", "process hung", "process went silent", "process died"};
    news.fields["cause"] = causes.at(static_cast<std::size_t>(worst));
    if (!first_sign.cause.empty()) news.fields["first_sign"] = first_sign.cause;
  }
  news.fields["culprits"] = std::move(culprits);
  return news;
}

/// The fault in a job with `restart_processes`, where all exit and no join phase finds the culprit.
inline event restart_event(std::int64_t generation, const fault& why, const member_list& sealed) {
  std::vector<member> culprits;
  for (int rank = 0; rank < sealed.size(); ++rank) {
    if (sealed.at(rank).who.id() == why.culprit) culprits.push_back(sealed.describe(rank));
  }
  event news{"fault", generation, {{"cause", why.cause}, {"culprits", std::move(culprits)}}};
  if (why.kind == fault_kind::died) news.fields["cause"] = "process died";
  if (why.kind == fault_kind::silent) news.fields["cause"] = "process went silent";
  return news;
}

/// In a job with `restart_processes`, a process whose training thread hangs has to name itself.
inline event hang_event(const local_view& view, const process& self) {
  const std::vector<member> culprits{{view.rank(), self.host, self.mark.pid}};
  return {"fault", view.generation, {{"cause", "process hung"}, {"culprits", culprits}}};
}

}  // namespace stint::detail
