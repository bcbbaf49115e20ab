#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <stint/core/fingerprint.hpp>
#include <stint/elastic/detail/roster.hpp>
#include <stint/elastic/detail/tally.hpp>

namespace stint::detail {

/// Covers the messages and the generation records.
inline constexpr int protocol_version = 1;

enum class round_kind : std::uint8_t {
  exchange,
  step,    ///< A newcomer may be let in after it.
  finish,  ///< Its verdict completes the job.
};

enum class fault_kind : std::uint8_t {
  none,  ///< The generation ended in order, to let a process in.
  died,
  silent,
  hung,
  reported,
};

struct fault {
  fault_kind kind = fault_kind::none;
  process_id culprit = 0;
  std::string cause{};
};

/// Coordinator to the members of the previous generation: come to mine.
struct summons {
  std::int64_t generation = 0;
  process coordinator{};
};

/// Up the tree: a subtree's answers.
struct ballot {
  std::int64_t generation = 0;
  std::int64_t round = 0;
  tally votes{};
};

/// Down the tree: everybody's answers.
struct verdict : ballot {
  bool last = false;  ///< The generation ends here, in order.
};

/// To a coordinator: let me in. From now on the sender ignores older verdicts.
struct hello {
  std::int64_t generation = 0;
  process who{};
  std::optional<verdict> last_seen{};
};

/// From a coordinator. Whoever is not in the roster is a spare.
struct welcome {
  roster sealed{};
  /// The newest verdict that any survivor saw. It settles a vote that was cut short.
  std::optional<verdict> settlement{};
};

/// Floods the tree: this generation has ended.
struct over {
  std::int64_t generation = 0;
  fault why{};
};

/// From the coordinator: the job's completion is on record.
struct farewell {
  std::int64_t generation = 0;
};

struct heartbeat {};

using message = std::variant<heartbeat, summons, ballot, verdict, hello, welcome, over, farewell>;

/// The record whose creation makes a process a generation's coordinator.
struct claim {
  std::int64_t generation = 0;
  process coordinator{};
  int protocol = protocol_version;
  stint::fingerprint fingerprint{};
};

/// What the store says about a run.
struct survey {
  std::optional<claim> newest{};
  std::optional<roster> sealed{};  ///< The newest that was, which may be older than the claim.
  bool finished = false;           ///< Whether `sealed` completed the job.
  std::string beat{};              ///< Changes while a coordinator lives.
  bool claimant_dead = false;      ///< Provably.
  bool members_dead = true;        ///< Provably, all of `sealed`.
};

}  // namespace stint::detail
