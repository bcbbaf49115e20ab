#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/elastic/detail/membership/failure_detector.hpp>
#include <stint/elastic/detail/membership/rendezvous/candidate.hpp>
#include <stint/elastic/detail/membership/rendezvous/election_policy.hpp>
#include <stint/elastic/detail/membership/rendezvous/follower.hpp>
#include <stint/elastic/detail/membership/spare_list.hpp>
#include <stint/elastic/detail/membership/voting/tree_round.hpp>

namespace stint::detail {

/// The membership protocol of one process: it gets the process into a generation, carries its
/// votes, and finds the next generation after a fault. `docs/protocol.md` gives the rules.
///
/// It is a state machine with no thread, clock or I/O of its own. The public functions are its
/// inputs, and `protocol_io` takes its outputs, so a job and the simulation run the same code. This
/// class moves between the phases, and leaves the work within one to the process's role in it:
/// `candidate`, `follower`, or `tree_round` for a member.
///
///     discovering -+-> claiming -> collecting -> sealing -+-> active -> finishing -> stopped
///          ^       +-> following -------------------------+-> spare
///          +-------------------- the generation ends ------------+
class protocol {
 public:
  protocol(protocol_io& io, process self, job_shape shape, std::int64_t first_generation)
      : io_{&io},
        self_{std::move(self)},
        shape_{std::move(shape)},
        first_generation_{first_generation} {}

  protocol(const protocol&) = delete;
  protocol& operator=(const protocol&) = delete;

  /// Sets the time. Call it before each input.
  protocol& at(instant now) {
    now_ = now;
    return *this;
  }

  /// When `on_tick` is next due. Any input can bring that time forward.
  instant next_tick() const {
    if (phase_ == phase::stopped) return instant::max();
    auto next = std::min(detector_.next_tick(), thread_check_.next_tick(now_));
    if (phase_ == phase::discovering && may_survey()) next = std::min(next, next_survey_);
    const bool polls = phase_ == phase::collecting || follower_.has_batch();
    return polls ? std::min(next, deadline_after(poll_interval, now_)) : next;
  }

  // Inputs from the training thread and its watchdog.

  /// Votes in the next round. `vote_decided` answers, however many faults come between.
  void vote(std::int64_t generation, round_kind kind, const vote_set& answer) {
    if (!is_active_in(generation)) return io_->vote_decided(std::nullopt);
    handle(self_.id(), round_.cast(kind, answer));
  }

  /// Ends the generation for all members, because of a fault that this process has seen.
  void abandon(std::int64_t generation, fault_kind kind, const std::string& cause) {
    if (!is_active_in(generation)) return;
    end_generation({kind, 0, fmt::format("rank {}: {}", view().rank(), cause)});
  }

  /// Declares that this process's training thread is not the cause of a stall in `generation`.
  void mark_responsive(std::int64_t generation) {
    if (thread_check_.mark_responsive(generation)) on_thread_responsive();
  }

  /// Whether the training thread waits for a generation. While it does, it cannot count as hung.
  void set_joining(bool joining) {
    if (thread_check_.set_joining(joining)) on_thread_responsive();
  }

  /// The training thread is in a declared section until `end`. No member counts as hung till then.
  void set_section_deadline(instant end) {
    thread_check_.set_section_deadline(end);
    check_thread();
  }

  /// What this process asks of the candidates that it joins from now on.
  void set_request(rank_request request) { request_ = std::move(request); }

  // Inputs from the network and the timer.

  void on_message(process_id from, const message& content) {
    if (phase_ == phase::stopped) return;
    detector_.heard_from(from, now_);
    if (awaits_first_reply_of(from)) follower_.note_contact(now_);
    std::visit([&](const auto& each) { this->handle(from, each); }, content);
  }

  /// A link has failed. Unless the peer's host says `is_dead`, this process may be the one cut off.
  void on_lost(process_id peer, const std::string& why, bool is_dead) {
    if (is_dead || !awaits_first_reply_of(peer)) lose(peer, why, is_dead);
  }

  void on_tick() {
    if (phase_ == phase::stopped) return;
    for (const auto peer : detector_.timed_out(now_)) {
      io_->disconnect(peer);
      lose(peer, fmt::format("silent for {:g} s", shape_.heartbeat_timeout.count()), false);
    }
    if (detector_.heartbeat_is_due(now_)) send_heartbeats();
    if (phase_ == phase::discovering && now_ >= next_survey_) request_survey();
    if (phase_ == phase::collecting) try_to_seal();
    follower_.flush();
    check_thread();
    check_regroup_timeout();
  }

  // Inputs from the store. Each answers a request that went through `protocol_io`.

  /// The records tell a discovering process what to do, and a coordinator that it was replaced.
  void on_survey(const survey& run) {
    survey_is_pending_ = false;
    const auto newest = run.newest ? run.newest->generation : 0;
    if (phase_ == phase::active && newest > generation_) {
      return end_generation({fault_kind::reported, 0, "another process has taken the job over"});
    }
    if (phase_ != phase::discovering && phase_ != phase::collecting) return;
    if (const auto difference = election_.refusal(run)) {
      return fail(config_error{"the run directory is in use by another job: " + *difference});
    }
    if (election_.job_is_complete(run)) return finish();
    if (phase_ == phase::collecting) {
      if (newest > generation_) discover(seconds{0});
      return;
    }
    const bool may_act = newest >= generation_ && !thread_check_.is_suspect();
    if (may_act && election_.may_claim(run, gave_up_on_, now_)) {
      phase_ = phase::claiming;
      claimed_ = std::max(newest + 1, first_generation_);
      io_->try_claim(election_.claim_for(claimed_));
    } else if (may_act && election_.may_follow(run)) {
      join_unasked(run);
    } else {
      discover(backoff_.next_delay(now_));
    }
  }

  /// The claim has won if `previous`, the members of the last generation, has a value.
  void on_claimed(std::int64_t generation, std::optional<member_list> previous) {
    if (phase_ != phase::claiming || generation != claimed_) return;
    if (!previous) return discover(seconds{0});
    generation_ = generation;
    phase_ = phase::collecting;
    follower_.note_contact(now_);
    candidate_.emplace(*io_, shape_, self_, generation, std::move(*previous), fault_, now_);
    if (const auto& seen = round_.last_verdict()) candidate_->on_verdict(*seen);
    candidate_->request_rejoins(joined_status(), spares_.take_all());
    replay_early_joins();
    if (phase_ == phase::collecting) try_to_seal();
  }

  /// A seal that has won begins the generation. A candidate that got no rank becomes a spare.
  void on_sealed(std::int64_t generation, bool won) {
    if (phase_ != phase::sealing || generation != generation_) return;
    if (!won) return discover(seconds{0});
    io_->report(generation_event(proposed_, shape_.ranks, self_.host));
    const auto update = coordinator_update(proposed_, candidate_->last_vote());
    if (update.coordinator.where.id == self_.id()) return install(update);
    io_->send(update.coordinator.where, update);
    install({static_cast<const membership_view&>(update)});
  }

  void on_finish_recorded() {
    if (phase_ == phase::finishing) announce_completion();
  }

  /// A failed request may or may not have taken effect, so the records must be read again.
  void on_store_error(const std::string& why) {
    survey_is_pending_ = false;
    backoff_.set_reason(why);
    if (phase_ == phase::finishing) must_record_finish_ = true;
    if (is_in(phase::discovering, phase::claiming, phase::sealing))
      discover(backoff_.next_delay(now_));
  }

 private:
  enum class phase : std::uint8_t {
    discovering,  ///< Reads the records, to decide whether to claim or to follow.
    claiming,     ///< Waits for the store to say whether its claim has won.
    collecting,   ///< Is the candidate, and waits for the others to join.
    sealing,      ///< Waits for the store to accept the members that it has chosen.
    following,    ///< Has joined a candidate, and waits for the view.
    spare,        ///< Got no rank, and waits for the next generation.
    active,       ///< Has a rank in a live generation.
    finishing,    ///< All have voted to finish, and the store has yet to record that.
    stopped,      ///< Has left the job for good.
  };

  static constexpr seconds poll_interval{0.02};

  /// The view of the last generation in which this process had a rank.
  const local_view& view() const { return round_.view(); }
  bool is_in(auto... phases) const { return ((phase_ == phases) || ...); }
  bool is_active_in(std::int64_t number) const {
    return is_in(phase::active) && number == generation_;
  }
  bool coordinates() const { return phase_ == phase::active && view().is_coordinator(); }

  // Discovery: reading the records, to find a generation to claim or to join.

  /// Drops the present role, and reads the records after `delay`.
  void discover(seconds delay) {
    release_followers();
    phase_ = phase::discovering;
    next_survey_ = deadline_after(delay, now_);
    if (delay <= seconds{0}) request_survey();
  }

  /// A coordinator has work of its own, so one that gives up its rank lets another member claim.
  seconds election_delay() const {
    if (view().is_coordinator() && request_.other_than == view().rank())
      return shape_.follower_wait();
    return election_.delay_for(view(), fault_.culprit);
  }

  bool may_survey() const { return !survey_is_pending_ && !thread_check_.is_suspect(); }

  void request_survey() {
    if (!may_survey()) return;
    survey_is_pending_ = true;
    io_->take_survey(
        {self_, view().generation, generation_, shape_.restart_processes, coordinates()});
  }

  /// Reports a long wait for a generation, and gives up at the regroup timeout.
  void check_regroup_timeout() {
    if (phase_ == phase::stopped) return;
    if (is_in(phase::active, phase::spare)) return backoff_.reset();
    if (backoff_.has_timed_out(now_)) {
      const auto limit = shape_.regroup_timeout.count();
      fail(error{fmt::format("no generation in {:g} s: {}", limit, backoff_.reason())});
    } else if (backoff_.should_warn(now_)) {
      io_->report({"waiting", generation_, {{"cause", backoff_.reason()}}});
    }
  }

  // The follower's side of the join phase.

  void join_unasked(const survey& run) {
    const auto generation = run.newest->generation;
    const auto leader = follower_.choose_leader(run, gave_up_on_ == generation);
    if (!leader) return discover(shape_.relay_wait());
    follow(generation);
    follower_.join_unasked(generation, *leader, own_status(), view().generation > 0, now_);
  }

  void follow(std::int64_t generation) {
    release_followers();
    spares_.dismiss(generation_ended{view().generation});
    if (generation > generation_) follower_.move_on(now_);
    generation_ = generation;
    phase_ = phase::following;
    backoff_.set_reason({});
  }

  member_status joined_status() const {
    auto own = round_.status();
    own.request = request_;
    own.silent_neighbour = silent_neighbour_;
    return own;
  }

  member_status own_status() const {
    auto own = joined_status();
    if (thread_check_.is_suspect()) own.state = peer_state::hung;
    return own;
  }

  bool is_led_by(process_id peer) const {
    return is_in(phase::following, phase::spare) && peer == follower_.leader().id;
  }

  bool awaits_first_reply_of(process_id peer) const {
    return phase_ == phase::following && is_led_by(peer) && !follower_.has_heard_leader();
  }

  void give_up_on_leader() {
    gave_up_on_ = generation_;
    discover(backoff_.next_delay(now_) + (phase_ == phase::spare ? seconds{0} : election_delay()));
  }

  /// Follows a newer generation. The candidate repeats its request if a relay has failed.
  void handle(process_id /*from*/, const rejoin_request& request) {
    const bool is_repeated = request.generation == generation_ && request.from_candidate &&
                             is_in(phase::following, phase::discovering) &&
                             request.generation > view().generation;
    if (request.generation <= generation_ && !is_repeated) return;
    if (phase_ == phase::finishing) return io_->record_finish(generation_);
    if (phase_ == phase::active) {
      const auto kind = request.after_stall ? fault_kind::stalled : fault_kind::reported;
      if (!announce_end({kind, 0, "another member began the next generation"})) return;
    }
    follow(request.generation);
    follower_.answer(request, own_status(), now_);
  }

  void handle(process_id /*from*/, const save_request& request) {
    if (request.generation == generation_ && phase_ == phase::following) io_->must_save(request);
  }

  void handle(process_id /*from*/, const verdict_request& request) {
    if (const auto& seen = round_.last_verdict()) io_->send(request.reply_to, verdict_copy{*seen});
  }

  // The leader's side of the join phase.

  /// A candidate counts a join, a relay passes it on, and a coordinator takes on latecomers as
  /// spares. Any other process tells the sender to look elsewhere.
  void handle(process_id from, const join_message& join) {
    const bool is_current = join.generation == generation_;
    const bool is_early = phase_ == phase::claiming ? join.generation == claimed_
                                                    : phase_ == phase::sealing && is_current;
    if (is_early) early_joins_.emplace_back(from, join);
    if (is_early || join.generation > generation_) return;
    const auto* newcomer = join.unasked_sender(from);
    const bool is_open = is_current && is_in(phase::collecting, phase::following);
    if (is_open && newcomer != nullptr) io_->send(newcomer->control, heartbeat{});
    if (is_open && phase_ == phase::following && follower_.relay(from, join, now_)) return;
    if (is_open && phase_ == phase::collecting) {
      if (const auto sender = candidate_->on_join(from, join, now_)) detector_.watch(*sender, now_);
      try_to_seal();
    } else if (is_active_in(join.generation) && view().is_coordinator() &&
               (!join.newcomers.empty() || view().has_member(from))) {
      spares_.add(join.newcomers, view(), now_);
    } else if (phase_ != phase::finishing) {
      io_->send({from}, generation_ended{join.generation});
    }
  }

  void handle(process_id /*from*/, const verdict_copy& copy) {
    if (phase_ != phase::collecting) return;
    candidate_->on_verdict(copy.whole);
    try_to_seal();
  }

  /// A peer can read this process's claim or seal before the store's reply has arrived here.
  void replay_early_joins() {
    for (const auto& [from, join] : std::exchange(early_joins_, {})) on_message(from, join);
  }

  /// Ends the join phase if the candidate has enough processes, or if they can never fit the mesh.
  void try_to_seal() try {
    if (auto members = candidate_->decide(now_)) {
      proposed_ = std::move(*members);
      phase_ = phase::sealing;
      io_->try_seal(proposed_);
    } else if (candidate_->tracker().is_complete(now_)) {
      backoff_.set_reason(candidate_->wait_reason());
    }
  } catch (const config_error& problem) {
    refuse({fault_kind::refused, 0, problem.what()});
  }

  /// Tells the processes that have joined through this one to look elsewhere.
  void release_followers(const fault& why = {}) {
    const generation_ended ended{generation_, why};
    if (is_in(phase::collecting, phase::sealing)) {
      for (const auto& each : detector_.watched()) io_->send(each, ended);
    }
    follower_.release_children(ended);
    detector_.forget_all();
  }

  // Entering a generation.

  void handle(process_id /*from*/, const view_update& update) {
    if (update.generation != generation_ || update.generation <= view().generation) return;
    if (is_in(phase::following, phase::discovering)) install(update);
  }

  /// Ends the join phase for this process, which becomes a member or a spare.
  void install(const view_update& update) {
    round_.resolve(update.newest_verdict);
    fault_ = {};
    candidate_.reset();
    follower_.on_view(update);
    backoff_.reset();
    detector_.forget_all();
    if (update.subtree.empty()) {
      phase_ = phase::spare;
      detector_.watch(follower_.leader(), now_);
    } else {
      phase_ = phase::active;
      thread_check_.on_view(now_);
      round_.begin(update, shape_.fan_out);
      for (const auto& neighbour : view().neighbours()) detector_.watch(neighbour, now_);
      spares_.add(update.spares, view(), now_);
      // After a handover, newcomers go to the candidate until the beat record names this process.
      if (view().is_coordinator() && claimed_ != generation_) io_->beat({generation_, self_});
    }
    replay_early_joins();
  }

  // Voting: ballots go up the control tree, and the coordinator's verdict comes down.

  void handle(process_id from, const ballot& vote) {
    if (!is_active_in(vote.generation)) return;
    auto all = round_.collect(from, vote);
    if (!all) return;
    const bool grows =
        round_.kind() == round_kind::step && !all->votes.busy && spares_.could_grow(shape_, view());
    spares_.count_in(all->votes);
    const bool is_last = grows || all->votes.ends_generation;
    handle(self_.id(), verdict{std::move(*all), is_last});
  }

  void handle(process_id /*from*/, const verdict& result) {
    // Once this process has joined a newer generation, only that one's view may decide its vote.
    if (result.generation != generation_ || !round_.accept(result)) return;
    if (round_.kind() == round_kind::departure) {
      depart();
    } else if (result.last && phase_ == phase::active) {
      end_generation({});
    }
    if (round_.kind() == round_kind::finish) {
      const bool undisturbed = std::exchange(phase_, phase::finishing) == phase::active;
      if (!undisturbed || view().is_coordinator()) io_->record_finish(generation_);
    }
    io_->vote_decided(result.votes.cut_to(view().rank()));
  }

  // Detecting faults: of peers, and of this process's own training thread.

  /// The periodic work: signs of life for peers and for the store, and the retry of a failed write.
  void send_heartbeats() {
    for (const auto& peer : detector_.watched()) io_->send(peer, round_.heartbeat_for(peer.id));
    const bool is_candidate = phase_ == phase::collecting;
    if (is_candidate || coordinates()) {
      io_->beat(is_candidate ? candidate_->beat() : beat_record{generation_, self_});
      request_survey();  // Finds a successor whose rejoin request did not get through.
    }
    if (std::exchange(must_record_finish_, false)) io_->record_finish(generation_);
  }

  void handle(process_id from, const heartbeat& beat) {
    if (phase_ != phase::active || !view().is_neighbour(from)) return;
    round_.set_in_section(from, beat.in_section, true);
  }

  /// Acts on a peer that is dead or silent, according to what that peer was to this process.
  void lose(process_id peer, const std::string& why, bool is_dead) {
    const auto state = is_dead ? peer_state::dead : peer_state::silent;
    detector_.forget(peer);
    spares_.remove(peer);
    if (phase_ == phase::collecting) {
      candidate_->on_lost(peer, state, now_);
      try_to_seal();
    } else if (is_in(phase::active, phase::finishing)) {
      if (!view().is_neighbour(peer)) return;
      if (!is_dead) silent_neighbour_ = peer;
      const auto cause = fmt::format("lost rank {}: {}", view().rank_of(peer), why);
      end_generation({is_dead ? fault_kind::died : fault_kind::silent, peer, cause});
    } else if (is_led_by(peer)) {
      backoff_.set_reason("cannot reach the coordinator: " + why);
      give_up_on_leader();
    } else {
      follower_.on_lost(peer, state);
    }
  }

  void check_thread() {
    if (phase_ == phase::stopped) return;
    round_.set_in_section(self_.id(), thread_check_.is_in_section(now_), phase_ == phase::active);
    if (thread_check_.is_hung(now_)) {
      if (shape_.restart_processes) io_->report(hang_event(view(), self_));
      leave("its training thread hangs, or does long work that needs a section; " + fault_.cause);
    } else if (thread_check_.is_late_to_join(now_)) {
      abandon(generation_, fault_kind::stalled, "its training thread has not come to join");
    }
  }

  /// The training thread was suspected of hanging, and has turned out not to.
  void on_thread_responsive() {
    if (phase_ == phase::stopped) return;
    if (shape_.restart_processes) return leave("restarting; " + fault_.cause);
    if (phase_ == phase::following) follower_.report(own_status());
  }

  // Ending a generation.

  void handle(process_id from, const generation_ended& ended) {
    if (ended.generation != generation_) return;
    if (is_led_by(from)) {
      ended.why.kind == fault_kind::refused ? refuse(ended.why) : give_up_on_leader();
    } else if (is_in(phase::active, phase::finishing) && ended.why.kind != fault_kind::none) {
      end_generation(ended.why, from);
    }
  }

  /// `sender` is the neighbour that reported the fault, or 0 if this process saw it first-hand.
  void end_generation(const fault& why, process_id sender = 0) {
    // Once everybody has voted to finish, all that a fault can still prevent is the record.
    if (phase_ == phase::finishing) return io_->record_finish(generation_);
    if (announce_end(why, sender)) discover(election_delay());
  }

  /// Tells the neighbours and the training thread. Returns whether this process stays in the job.
  bool announce_end(const fault& why, process_id sender = 0) {
    fault_ = why;
    const bool may_be_hung = why.kind == fault_kind::stalled && !round_.is_waiting();
    if (may_be_hung) thread_check_.on_stall(generation_, now_);
    round_.end(why, sender);
    if (!shape_.restart_processes || thread_check_.is_suspect()) return true;
    phase_ = phase::stopped;
    if (why.kind != fault_kind::none) leave("restarting; " + why.cause);
    return false;
  }

  // Stopping: the job is complete, this process must be replaced, or the job cannot go on.

  void handle(process_id /*from*/, const job_complete& complete) {
    if (complete.generation == generation_) announce_completion();
  }

  void announce_completion() {
    if (generation_ == view().generation) round_.send_to_children(job_complete{generation_});
    spares_.dismiss(job_complete{generation_});
    finish();
  }

  void finish() {
    phase_ = phase::stopped;
    io_->finished();
  }

  /// The process is about to exit, and must not get a rank meanwhile.
  void depart() {
    if (phase_ == phase::active) announce_end({});
    phase_ = phase::stopped;
  }

  void leave(const std::string& why) {
    release_followers();
    phase_ = phase::stopped;
    io_->must_restart(why);
  }

  void refuse(const fault& why) {
    release_followers(why);
    fail(config_error{why.cause});
  }

  void fail(auto problem) {
    phase_ = phase::stopped;
    io_->failed(std::make_exception_ptr(std::move(problem)));
  }

  protocol_io* io_;
  process self_;
  job_shape shape_;
  std::int64_t first_generation_;  ///< Later than any checkpoint, whoever wrote it.
  instant now_;
  std::int64_t generation_ = 0;  ///< The newest generation that this process has led or joined.
  failure_detector detector_{shape_.heartbeat_timeout};
  thread_check thread_check_{shape_};
  tree_round round_{*io_, self_.id()};
  fault fault_;  ///< What ended the last generation.
  rank_request request_;
  process_id silent_neighbour_ = 0;

  election_policy election_{self_, shape_};
  join_backoff backoff_{shape_, self_.id()};
  instant next_survey_;
  std::int64_t gave_up_on_ = 0;  ///< The last generation whose leader was lost or turned it away.
  follower follower_{*io_, detector_, shape_, self_};

  std::int64_t claimed_ = 0;  ///< The last generation that this process tried to claim.
  std::optional<candidate> candidate_;
  std::vector<std::pair<process_id, join_message>> early_joins_;
  member_list proposed_;  ///< The members that it is sealing.
  spare_list spares_{*io_, detector_};

  phase phase_ = phase::discovering;
  bool survey_is_pending_ = false;
  bool must_record_finish_ = false;
};

}  // namespace stint::detail
