#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include <stint/core/event.hpp>
#include <stint/elastic/detail/roll_call.hpp>

// The events that a coordinator reports.
namespace stint::detail {

inline event generation_event(const roster& sealed, int wanted) {
  std::vector<member> members;
  members.reserve(sealed.members.size());
  event news{"generation", sealed.generation};
  double started = news.time;
  for (int rank = 0; rank < sealed.size(); ++rank) {
    members.push_back(sealed.describe(rank));
    started = std::min(started, sealed.at(rank).who.started);
  }
  news.fields["started"] = started;
  news.fields["members"] = std::move(members);
  news.fields["coordinator_pid"] = std::int64_t{sealed.describe(sealed.coordinator).pid};
  news.fields["wanted"] = std::int64_t{wanted};
  news.fields["spares"] = static_cast<std::int64_t>(sealed.spares.size());
  return news;
}

/// The first sign of a fault is often a bystander's broken collective. So the culprits are those
/// who miss the roll call, and the first sign is the cause only if it agrees or nobody is missing.
inline std::optional<event> fault_event(const roll_call& roll, const fault& first_sign) {
  const auto& previous = roll.previous();
  std::vector<member> culprits;
  for (const int rank : roll.absentees()) culprits.push_back(previous.describe(rank));
  if (culprits.empty() && first_sign.kind == fault_kind::none) return std::nullopt;

  std::string cause = first_sign.cause;
  if (roll.survivors() == 0) {
    cause = "the whole job was lost";
  } else if (!culprits.empty() && first_sign.kind != fault_kind::hung) {
    cause = roll.anybody_is_silent() ? "process went silent" : "process died";
  }
  event news{"fault", previous.generation};
  news.fields["cause"] = std::move(cause);
  news.fields["culprits"] = std::move(culprits);
  return news;
}

}  // namespace stint::detail
