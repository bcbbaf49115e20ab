#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include <stint/core/fingerprint.hpp>
#include <stint/elastic/detail/membership/member_list.hpp>
#include <stint/elastic/detail/membership/rank_request.hpp>
#include <stint/elastic/detail/membership/voting/vote_set.hpp>

// What the processes of a job send each other, and what they keep in the store, to agree on their
// members and to vote. `protocol` acts on all of it, and codec.hpp gives its encodings.
namespace stint::detail {

/// The version of the messages and of the generation records.
inline constexpr int protocol_version = 1;

enum class round_kind : std::uint8_t {
  exchange,   ///< Any decision but those below.
  step,       ///< A commit. A newcomer may be let in after it.
  finish,     ///< Its verdict completes the job.
  departure,  ///< This process leaves the job at its verdict. To the others it is an `exchange`.
};

enum class fault_kind : std::uint8_t {
  none,      ///< The generation ended in order, to let a process in or at an operator's order.
  died,      ///< A member's host closed or refused a connection.
  silent,    ///< A member missed its heartbeats, or cannot be reached.
  stalled,   ///< All members are alive, but one has waited too long for the others.
  reported,  ///< A member ended the generation for a reason of its own.
  refused,   ///< No generation can be formed, and waiting would not help.
};

struct fault {
  fault_kind kind = fault_kind::none;
  process_id culprit = 0;
  std::string cause{};
};

/// From a candidate, or forwarded by a relay: join this generation.
struct rejoin_request {
  std::int64_t generation = 0;
  endpoint reply_to{};
  bool from_candidate = true;
  bool after_stall = false;
  std::vector<endpoint> forward_to{};  ///< The processes for which the receiver is the relay.
};

/// Up the control tree: the merged votes of a subtree.
struct ballot {
  std::int64_t generation = 0;
  std::int64_t round = 0;
  vote_set votes{};
};

/// Down the control tree: the votes of all members, cut to the receiver's subtree.
struct verdict : ballot {
  bool last = false;  ///< The generation ends here, in order.
  /// After a fault, its votes are sent only where they are needed. Never so for a step's verdict.
  bool is_large = false;

  verdict cut_to(std::span<const int> ranks) const {
    return {{generation, round, votes.cut_to(ranks)}, last};
  }
};

/// Names a round, and orders it among all of a run's.
struct round_id {
  std::int64_t generation = 0;
  std::int64_t round = 0;

  static round_id of(const auto& vote) { return {vote.generation, vote.round}; }
  auto operator<=>(const round_id&) const = default;
};

/// The last step that a process applied, and its rank at the time.
struct step_mark {
  std::int64_t generation = 0;
  std::int64_t round = 0;
  int rank = 0;
};

enum class peer_state : std::uint8_t {
  joined,  ///< From now on the process ignores the verdicts of older generations.
  hung,    ///< The process answers, but its training thread does not.
  silent,
  dead,
  unknown,  ///< Never sent: the candidate has had no word of the process yet.
};

/// What a candidate learns about one process, from that process or from its relay.
struct member_status {
  process_id id = 0;
  peer_state state = peer_state::joined;
  std::optional<verdict> last_verdict{};  ///< Without its votes, if it is large.
  step_mark last_step{};
  std::optional<round_id> open_vote{};  ///< The round whose outcome the process waits for.
  rank_request request{};
  process_id silent_neighbour = 0;  ///< The last one in a control tree that it could not hear.
};

/// From a candidate, to one process that has seen a large verdict which others wait for.
struct verdict_request {
  endpoint reply_to{};
};

/// The answer to that: the last verdict that the sender saw.
struct verdict_copy {
  verdict whole{};
};

/// To a candidate or a relay: the status of the sender, or a relay's batch of its children's.
struct join_message {
  std::int64_t generation = 0;
  std::vector<member_status> statuses{};
  std::vector<process> newcomers{};  ///< Those among them that came without a rejoin request.

  /// The sender, if it came unasked and speaks for itself. Otherwise null.
  const process* unasked_sender(process_id from) const {
    return !newcomers.empty() && newcomers[0].id() == from ? newcomers.data() : nullptr;
  }
};

/// A member as the control tree needs to know it. `since` and `node` are as in `member_entry`.
struct tree_node {
  int rank = 0;
  endpoint where{};
  std::int64_t since = 0;
  int node = 0;
  int rpc_port = 0;
  bool awaits_verdict = false;  ///< It needs the view's `newest_verdict`.
};

/// What all members know of their generation.
struct membership_view {
  std::int64_t generation = 0;
  int size = 0;
  tree_node coordinator{};
  std::int64_t last_arrival = 0;  ///< The newest generation that gave a newcomer a rank.
  /// The newest verdict that any survivor saw. It decides a vote that a fault cut short. A large
  /// one goes only to the subtrees in which a member awaits it.
  std::optional<verdict> newest_verdict{};
  int confined = 1;
  int hosts = 0;  ///< That have ranks.
  link_status links{};
};

/// Begins a generation. It goes down the new tree, and each member is sent only its own subtree.
struct view_update : membership_view {
  std::vector<tree_node> subtree{};  ///< The receiver first. Empty for a spare.
  tree_node parent{};
  std::vector<process> spares{};        ///< Only for the coordinator.
  std::vector<std::string> left_out{};  ///< Likewise. As in `member_list`.
};

/// Floods the tree after a fault. To a follower or a spare it means: look elsewhere.
struct generation_ended {
  std::int64_t generation = 0;
  fault why{};
};

/// From a candidate that has too few processes to go on: write a checkpoint of what you hold.
struct save_request {
  std::int64_t generation = 0;
  std::int64_t stepped_in = 0;  ///< The generation of the newest step.
  std::vector<int> holders{};   ///< The ranks of that generation which have the step.
  std::vector<process_id> holder_ids{};
};

/// Down the control tree: the store has recorded that the job is complete.
struct job_complete {
  std::int64_t generation = 0;
};

struct heartbeat {
  bool in_section = false;  ///< Some member on the sender's side of the link is in a section.
};

using message =
    std::variant<heartbeat, rejoin_request, ballot, verdict, join_message, view_update,
                 generation_ended, job_complete, save_request, verdict_request, verdict_copy>;

/// A record in the store. The process that creates it is the candidate for that generation.
struct claim {
  std::int64_t generation = 0;
  process coordinator{};
  int protocol = protocol_version;
  stint::fingerprint fingerprint{};
  double heartbeat_timeout = 0;  ///< Tells an operator how long its beat may stand still.
};

/// A record in the store that a candidate or coordinator keeps replacing, to show that it lives.
struct beat_record {
  std::int64_t generation = 0;
  process coordinator{};
  std::vector<endpoint> bootstrap_relays{};
  std::uint64_t nonce = 0;  ///< Makes each beat differ from the last.
  std::int64_t step = 0;    ///< The coordinator's last, by which a launcher sees progress.
};

/// What the reader of a survey knows of itself. It spares most surveys from reading a member list.
struct survey_request {
  process self{};
  std::int64_t ranked_in = 0;    ///< The last generation in which it had a rank.
  std::int64_t last_joined = 0;  ///< The last generation that it led or joined.
  bool restarts = false;         ///< Whether the death of any member ends them all.
  bool prunes = false;           ///< It is the coordinator, which removes old records on the way.
};

/// A summary of a run's records, from which a process decides whether to claim, follow or exit.
struct survey {
  std::optional<claim> newest{};  ///< Its `coordinator` is the present one, after a handover.
  std::int64_t sealed = 0;   ///< The newest sealed generation, which may be older than the claim.
  bool finished = false;     ///< Whether the sealed generation completed the job.
  std::string beat{};        ///< Changes while a coordinator lives.
  bool is_member = false;    ///< Whether the reader is in the sealed generation.
  bool same_launch = false;  ///< Whether it shares a launcher with a member of that.
  std::vector<endpoint> bootstrap_relays{};  ///< Of the newest claim, while that is unsealed.
  // Only the provably dead count. The members are checked only if the reader could act on that.
  bool coordinator_dead = false;
  bool any_member_dead = false;
  bool all_members_dead = false;
};

}  // namespace stint::detail
