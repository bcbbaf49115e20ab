#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <stint/core/fingerprint.hpp>
#include <stint/elastic/detail/membership/member_list.hpp>
#include <stint/elastic/detail/membership/voting/vote_set.hpp>

namespace stint::detail {

/// Covers the messages and the generation records.
inline constexpr int protocol_version = 1;

enum class round_kind : std::uint8_t {
  exchange,
  step,    ///< A newcomer may be let in after it.
  finish,  ///< Its verdict completes the job.
};

enum class fault_kind : std::uint8_t {
  none,  ///< The generation ended in order, to let a process in or at an operator's order.
  died,
  silent,
  stalled,  ///< All are alive, but somebody has waited too long.
  reported,
  refused,  ///< No generation can be formed, and waiting would not help.
};

struct fault {
  fault_kind kind = fault_kind::none;
  process_id culprit = 0;
  std::string cause{};
};

/// From a claimant, or passed on by an usher: answer the roll call for this generation.
struct rejoin_request {
  std::int64_t generation = 0;
  endpoint reply_to{};
  bool from_claimant = true;
  bool after_stall = false;
  std::vector<endpoint> wards{};  ///< Those for whom the receiver is the usher.
};

/// Up the tree: a subtree's answers.
struct ballot {
  std::int64_t generation = 0;
  std::int64_t round = 0;
  vote_set votes{};
};

/// Down the tree: everybody's answers.
struct verdict : ballot {
  bool last = false;  ///< The generation ends here, in order.
};

/// The last step that a process applied, and its rank at the time.
struct step_mark {
  std::int64_t generation = 0;
  std::int64_t round = 0;
  int rank = 0;
};

enum class presence : std::uint8_t {
  here,   ///< From now on it ignores older verdicts.
  stuck,  ///< The process answers, but its training thread does not.
  silent,
  dead,
};

struct member_status {
  process_id id = 0;
  presence state = presence::here;
  std::optional<verdict> last_seen{};
  step_mark last_step{};
};

/// To a claimant or its usher, for the sender or for its wards.
struct hello {
  std::int64_t generation = 0;
  std::vector<member_status> attendees{};
  std::vector<process> newcomers{};  ///< Those of them who came unasked.
};

/// Null if the sender was summoned, or speaks for others.
inline const process* unasked_sender(process_id from, const hello& greeting) {
  const auto& first = greeting.newcomers;
  return !first.empty() && first[0].id() == from ? first.data() : nullptr;
}

struct tree_node {
  int rank = 0;
  endpoint where{};
  std::int64_t since = 0;
  int node = 0;
};

/// What all members know of their generation.
struct membership_view {
  std::int64_t generation = 0;
  int size = 0;
  tree_node coordinator{};
  std::int64_t last_arrival = 0;  ///< The newest generation that seated a newcomer.
  /// The newest verdict that any survivor saw. It settles a vote that was cut short.
  std::optional<verdict> settlement{};
  int confined = 1;
};

/// Down the new tree, so that nobody is sent more than lies below it.
struct view_update : membership_view {
  std::vector<tree_node> subtree{};  ///< The receiver first. Empty for a spare.
  tree_node parent{};
  std::vector<process> spares{};  ///< Only for the coordinator.
};

/// Floods the tree: this generation has ended.
struct generation_ended {
  std::int64_t generation = 0;
  fault why{};
};

/// From a claimant that has too few to go on with: save what you have.
struct save_request {
  std::int64_t generation = 0;
  std::int64_t stepped_in = 0;  ///< The generation of the newest step.
  std::vector<int> holders{};   ///< The ranks of that generation which have the step.
  std::vector<process_id> holder_ids{};
};

/// Down the tree: the job's completion is on record.
struct job_complete {
  std::int64_t generation = 0;
};

struct heartbeat {
  bool excused = false;  ///< Somebody on the sender's side of this link is in a declared section.
};

using message = std::variant<heartbeat, rejoin_request, ballot, verdict, hello, view_update,
                             generation_ended, job_complete, save_request>;

/// The record whose creation lets a process hold a generation's roll call.
struct claim {
  std::int64_t generation = 0;
  process coordinator{};
  int protocol = protocol_version;
  stint::fingerprint fingerprint{};
  double heartbeat_timeout = 0;  ///< Tells an operator how long its beat may stand still.
};

/// The record that a living coordinator keeps replacing.
struct beat_record {
  std::int64_t generation = 0;
  process coordinator{};
  std::vector<endpoint> bootstrap_relays{};
  std::uint64_t nonce = 0;
};

/// What a process knows of itself, which saves most surveys from reading a roster.
struct survey_request {
  process self{};
  std::int64_t seated_in = 0;  ///< The last generation in which it had a rank.
  std::int64_t greeted = 0;    ///< The last whose roll call it answered.
  bool restarts = false;       ///< Whether the death of any member ends them all.
};

/// What the store says about a run, to one process.
struct survey {
  std::optional<claim> newest{};  ///< With the process that has since taken it over, if one has.
  std::int64_t sealed = 0;        ///< The newest that was, which may be older than the claim.
  bool finished = false;          ///< Whether that one completed the job.
  std::string beat{};             ///< Changes while a coordinator lives.
  bool is_member = false;         ///< Of the sealed generation.
  bool same_launch = false;       ///< As some member of the finished generation.
  std::vector<endpoint> bootstrap_relays{};  ///< Of the newest claim, while that is unsealed.
  // These count only the provably dead, and the members only if somebody could act on that.
  bool coordinator_dead = false;
  bool any_member_dead = false;
  bool all_members_dead = false;
};

}  // namespace stint::detail
