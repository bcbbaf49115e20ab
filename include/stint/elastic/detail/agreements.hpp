#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <stint/elastic/control_group.hpp>

// Agreements about things that one rank finds out for all, or that can fail on any rank.
namespace stint::detail {

/// Collective. The coordinator alone calls `ask`, which may use a store, and all get its answer. If
/// the store fails, the generation ends.
template <class Ask>
auto from_coordinator(control_group& ranks, const std::string& tag, Ask ask) {
  decltype(ask()) answer{};
  try {
    if (ranks.is_coordinator()) answer = ask();
  } catch (const storage_error& problem) {
    throw regroup{problem.what()};
  }
  return ranks.broadcast(tag, answer);
}

/// Collective. The coordinator calls `answer(question, rank)` for each rank's question, and each
/// rank gets only its own answer.
template <class Question, class Answer>
auto ask_coordinator(control_group& ranks, const std::string& tag, const Question& mine,
                     Answer answer) {
  std::vector<decltype(answer(mine, std::size_t{}))> answers;
  for (const auto& each : ranks.collect(tag, mine)) answers.push_back(answer(each, answers.size()));
  return ranks.scatter(tag, answers);
}

/// Why an action failed. Of several failures, the greatest is the one to report.
struct failure {
  bool is_permanent = false;  ///< It is not the store's, as an outage or a full disk is.
  std::string cause{};

  auto operator<=>(const failure&) const = default;
};

template <class Io>
void fields(Io io, failure& found) {
  io("is_permanent", found.is_permanent);
  io("cause", found.cause);
}

inline std::optional<failure> failure_of(const std::function<void()>& action) try {
  action();
  return std::nullopt;
} catch (const storage_error& problem) {
  return failure{false, problem.what()};
} catch (const error& problem) {
  return failure{true, problem.what()};
}

/// Collective. Every rank calls `action`, and all learn if it has failed on any.
inline std::optional<failure> on_all_ranks(control_group& ranks, const std::string& tag,
                                           const std::function<void()>& action) {
  return ranks.max(tag, failure_of(action));
}

/// For a write that only saves somebody time, or a read with a safe default.
inline void ignoring_store_failure(const std::function<void()>& action) try {
  action();
} catch (const storage_error&) {  // NOLINT(bugprone-empty-catch)
}

}  // namespace stint::detail
