#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/elastic/detail/membership/failure_detector.hpp>
#include <stint/elastic/detail/membership/rendezvous/candidate.hpp>
#include <stint/elastic/detail/membership/rendezvous/election_policy.hpp>
#include <stint/elastic/detail/membership/rendezvous/join_backoff.hpp>
#include <stint/elastic/detail/membership/rendezvous/join_relay.hpp>
#include <stint/elastic/detail/membership/thread_check.hpp>
#include <stint/elastic/detail/membership/voting/tree_round.hpp>

namespace stint::detail {

/// One process's way from generation to generation, as a state machine with no I/O and no clock of
/// its own. `docs/protocol.md` gives the rules and the faults that each one closes.
///
///     seeking -> claiming -> gathering -> sealing -> seated -> closing -> left
///         \---------------> following ------------/      \-> seeking, at a fault
///                               \-> parked
class protocol {
 public:
  protocol(protocol_io& io, const process& self, const job_shape& shape,
           std::int64_t first_generation)
      : io_{&io},
        self_{self},
        shape_{shape},
        first_generation_{first_generation},
        election_{self, shape},
        peers_{shape.heartbeat_timeout},
        backoff_{shape},
        thread_{shape},
        rounds_{io, self.id()} {}

  protocol(const protocol&) = delete;
  protocol& operator=(const protocol&) = delete;
  ~protocol() = default;

  /// Call before each input.
  protocol& at(instant now) {
    now_ = now;
    return *this;
  }

  /// When `on_tick` is due. Any input can bring that forward.
  instant next_tick() const {
    auto next = peers_.next_tick();
    if (phase_ == phase::seeking && wants_survey()) next = std::min(next, next_survey_);
    if (phase_ == phase::gathering || relay_.has_news()) {
      next = std::min(next, deadline_after(short_tick, now_));
    }
    next = std::min(next, thread_.next_tick(now_));
    return phase_ == phase::left ? instant::max() : next;
  }

  // From the training thread and its watchdog.

  /// Answered by `settled`, however many faults come between.
  void vote(std::int64_t generation, round_kind kind, const vote_set& answer) {
    if (!is_seated_in(generation)) return io_->settled(std::nullopt);
    handle(self_.id(), rounds_.cast(kind, answer));
  }

  void abandon(std::int64_t generation, fault_kind kind, const std::string& cause) {
    if (!is_seated_in(generation)) return;
    end_generation({kind, 0, fmt::format("rank {}: {}", rounds_.place().rank(), cause)});
  }

  /// The training thread is not the one that a stall of that generation is waiting for.
  void mark_responsive(std::int64_t generation) {
    if (thread_.mark_responsive(generation)) release();
  }

  /// While it waits for a generation, it is vouched for in all.
  void set_joining(bool joining) {
    if (thread_.set_joining(joining)) release();
  }

  /// Nobody counts as hung before then.
  void set_section_deadline(instant end) {
    thread_.set_section_deadline(end);
    check_thread();
  }

  // From the network.

  void on_message(process_id from, const message& content) {
    if (phase_ == phase::left) return;
    peers_.heard(from, now_);
    if (phase_ == phase::following && from == leader_.id && !gathered_since_)
      gathered_since_ = now_;
    std::visit([&](const auto& each) { this->handle(from, each); }, content);
  }

  /// `is_dead` only if the peer's host said so. Otherwise it may be this process that is cut off.
  void on_lost(process_id peer, const std::string& why, bool is_dead) {
    const bool is_unreached = phase_ == phase::following && peer == leader_.id && !gathered_since_;
    if (is_dead || !is_unreached) lose(peer, why, is_dead);
  }

  void on_tick() {
    if (phase_ == phase::left) return;
    for (const auto peer : peers_.silent(now_)) {
      io_->disconnect(peer);
      lose(peer, fmt::format("silent for {:g} s", shape_.heartbeat_timeout.count()), false);
    }
    if (peers_.beat_is_due(now_)) beat();
    if (phase_ == phase::seeking && now_ >= next_survey_) request_survey();
    if (phase_ == phase::gathering) try_to_seal();
    report_wards();
    check_thread();
    check_patience();
  }

  // From the store.

  void on_survey(const survey& run) {
    surveying_ = false;
    const auto newest = run.newest ? run.newest->generation : 0;
    if (phase_ == phase::seated && newest > generation_) {
      return end_generation({fault_kind::reported, 0, "another process has taken the job over"});
    }
    if (phase_ != phase::seeking && phase_ != phase::gathering) return;
    if (const auto difference = election_.refusal(run)) {
      return fail(config_error{"the run directory is in use by another job: " + *difference});
    }
    if (election_.job_is_complete(run)) return finish();
    if (phase_ == phase::gathering) {
      if (newest > generation_) seek(seconds{0});
      return;
    }
    const bool may_act = newest >= generation_ && !thread_.is_suspect();
    if (may_act && election_.may_claim(run, gave_up_on_, now_)) {
      phase_ = phase::claiming;
      claimed_ = std::max(newest + 1, first_generation_);
      io_->try_claim(election_.claim_for(claimed_));
    } else if (may_act && election_.may_follow(run)) {
      approach(run);
    } else {
      seek_after_pause();
    }
  }

  /// `previous` is there if the claim won.
  void on_claimed(std::int64_t generation, std::optional<member_list> previous) {
    if (phase_ != phase::claiming || generation != claimed_) return;
    if (!previous) return seek(seconds{0});
    generation_ = generation;
    phase_ = phase::gathering;
    gathered_since_ = now_;
    candidate_.emplace(*io_, shape_, generation, std::move(*previous), fault_, now_);
    candidate_->summon(self_, rounds_.attendance(), std::exchange(spares_, {}));
    replay_early_messages();
    if (phase_ == phase::gathering) try_to_seal();
  }

  void on_sealed(std::int64_t generation, bool won) {
    if (phase_ != phase::sealing || generation != generation_) return;
    if (!won) return seek(seconds{0});
    io_->report(generation_event(decided_, shape_.ranks, self_.host));
    const auto answer = welcome_for(decided_, candidate_->roll().settlement());
    if (answer.coordinator.where.id == self_.id()) return take_place(answer);
    io_->send(answer.coordinator.where, answer);
    take_place({static_cast<const membership_view&>(answer)});
  }

  void on_finish_recorded() {
    if (phase_ == phase::closing) bid_farewell();
  }

  /// An error says nothing about the records, so the only way on is to read them again.
  void on_store_error(const std::string& why) {
    surveying_ = false;
    backoff_.note(why);
    if (phase_ == phase::closing) {
      must_record_finish_ = true;
    } else if (phase_ == phase::seeking || phase_ == phase::claiming || phase_ == phase::sealing) {
      seek_after_pause();
    }
  }

 private:
  enum class phase : std::uint8_t {
    seeking,
    claiming,
    gathering,
    sealing,
    following,
    parked,
    seated,
    closing,
    left
  };

  static constexpr seconds short_tick{0.02};

  bool is_seated_in(std::int64_t generation) const {
    return phase_ == phase::seated && generation == generation_;
  }

  void lose(process_id peer, const std::string& why, bool is_dead) {
    const auto how = is_dead ? presence::dead : presence::silent;
    peers_.forget(peer);
    spares_.erase(peer);
    if (phase_ == phase::gathering) {
      candidate_->lose(peer, how, now_);
      try_to_seal();
    } else if (phase_ == phase::seated || phase_ == phase::closing) {
      if (rounds_.place().is_neighbour(peer)) lose_neighbour(peer, why, is_dead);
    } else if (peer == leader_.id && (phase_ == phase::following || phase_ == phase::parked)) {
      backoff_.note("cannot reach the coordinator: " + why);
      give_up_on_leader();
    } else if (relay_.wards().contains(peer) && relay_.note({peer, how})) {
      report_wards();
    }
  }

  // Finding a generation.

  void seek(seconds delay) {
    dismiss_followers();
    phase_ = phase::seeking;
    next_survey_ = deadline_after(delay, now_);
    if (delay <= seconds{0}) request_survey();
  }

  void seek_after_pause() { seek(backoff_.next_pause()); }

  /// Members go to the store in turn, so that few do before a summons reaches them.
  seconds my_turn() const {
    const auto& place = rounds_.place();
    const bool root_is_lost = place.coordinator.where.id == fault_.culprit;
    const int turn = std::max(0, place.self.node - (root_is_lost ? 1 : 0));
    const auto level = static_cast<double>(std::bit_width(static_cast<unsigned>(turn)));
    return std::min(seconds{0.04} * level * level, shape_.heartbeat_timeout / 5);
  }

  void give_up_on_leader() {
    gave_up_on_ = generation_;
    seek(backoff_.next_pause() + (phase_ == phase::parked ? seconds{0} : my_turn()));
  }

  bool wants_survey() const { return !surveying_ && !thread_.is_suspect(); }

  void request_survey() {
    if (!wants_survey()) return;
    surveying_ = true;
    io_->take_survey({self_, rounds_.place().generation, generation_, shape_.restart_processes});
  }

  /// Tells those who wait on this process's roll call to look elsewhere.
  void dismiss_followers(const fault& why = {}) {
    if (phase_ == phase::gathering || phase_ == phase::sealing) {
      for (const auto& each : peers_.watched()) io_->send(each, generation_ended{generation_, why});
    }
    for (const auto& [id, ward] : relay_.wards())
      io_->send(ward, generation_ended{generation_, why});
    relay_ = {};
    peers_.forget_all();
  }

  void approach(const survey& run) {
    const auto generation = run.newest->generation;
    const bool has_doormen = !run.is_member && run.sealed != generation;
    if (has_doormen && !run.bootstrap_relays.empty() && gave_up_on_ != generation) {
      return follow(generation, run.bootstrap_relays[self_.id() / 2 % run.bootstrap_relays.size()],
                    true);
    }
    if (has_doormen && !bootstrap_relays::volunteers(self_.id(), shape_) &&
        ++waits_for_doormen_ <= 2) {
      return seek(shape_.usher_wait());
    }
    follow(generation, run.newest->coordinator.control, true);
  }

  void follow(std::int64_t generation, const endpoint& leader, bool unasked) {
    dismiss_followers();
    for (const auto& [id, spare] : std::exchange(spares_, {})) {
      io_->send(spare.control, generation_ended{rounds_.place().generation});
    }
    // Or two sides without a majority would void each other's claims for ever.
    const bool gathered_in_vain =
        gathered_since_ && now_ - *gathered_since_ > shape_.majority_wait() * 1.5;
    yields_ = yields_ || (gathered_in_vain && generation > generation_);
    gathered_since_ = unasked ? std::nullopt : std::optional{now_};
    generation_ = generation;
    phase_ = phase::following;
    leader_ = leader;
    backoff_.note({});
    // Only a member has a reason to give up early: it may claim instead.
    auto first_wait =
        rounds_.place().generation > 0 ? shape_.follower_wait() : shape_.heartbeat_timeout;
    if (yields_) first_wait = 2 * shape_.minority_wait();
    peers_.watch(leader, now_, unasked ? first_wait : shape_.heartbeat_timeout);
    greet(unasked);
  }

  void greet(bool unasked) {
    auto own = rounds_.attendance();
    if (thread_.is_suspect()) own.state = presence::stuck;
    io_->send(leader_, hello{generation_, {own}, std::vector(unasked ? 1 : 0, self_)});
  }

  void handle(process_id /*from*/, const rejoin_request& call) {
    const bool is_repeated = call.generation == generation_ && call.from_claimant &&
                             (phase_ == phase::following || phase_ == phase::seeking) &&
                             call.generation > rounds_.place().generation;
    if (call.generation <= generation_ && !is_repeated) return;
    if (phase_ == phase::closing) return io_->record_finish(generation_);
    if (phase_ == phase::seated) {
      const auto kind = call.after_stall ? fault_kind::stalled : fault_kind::reported;
      if (!announce_end({kind, 0, "another member began the next generation"})) return;
    }
    follow(call.generation, call.reply_to, false);
    relay_ = join_relay{call.wards};
    for (const auto& ward : call.wards) {
      io_->send(ward, rejoin_request{generation_, self_.control, false, call.after_stall});
    }
  }

  void release() {
    if (phase_ == phase::left) return;
    if (shape_.restart_processes) return leave("restarting; " + fault_.cause);
    if (phase_ == phase::following) greet(false);
  }

  void report_wards() {
    if (relay_.has_news()) io_->send(leader_, relay_.take_news(generation_));
  }

  void handle(process_id /*from*/, const view_update& answer) {
    if (answer.generation != generation_ || answer.generation <= rounds_.place().generation) return;
    if (phase_ == phase::following || phase_ == phase::seeking) take_place(answer);
  }

  void take_place(const view_update& answer) {
    rounds_.settle(answer.settlement);
    fault_ = {};
    yields_ = false;
    gathered_since_.reset();
    candidate_.reset();
    report_wards();
    relay_ = {};
    backoff_.renew();
    peers_.forget_all();
    if (answer.subtree.empty()) {
      phase_ = phase::parked;
      leader_ = answer.coordinator.where;
      peers_.watch(leader_, now_);
    } else {
      phase_ = phase::seated;
      thread_.on_seated(now_);
      rounds_.begin(answer, shape_.fan_out);
      for (const auto& each : rounds_.place().neighbours()) peers_.watch(each, now_);
      park_all(answer.spares);
      // Newcomers look for the claimant until a beat names its successor.
      if (rounds_.place().is_coordinator() && claimed_ != generation_)
        io_->beat({generation_, self_});
    }
    replay_early_messages();
  }

  /// A peer can learn of a generation before this process does.
  template <class Message>
  bool defer(process_id from, const Message& content) {
    const bool early = phase_ == phase::claiming
                           ? content.generation == claimed_
                           : content.generation == generation_ && phase_ == phase::sealing;
    if (early) early_.emplace_back(from, content);
    return early;
  }

  void replay_early_messages() {
    for (const auto& [from, content] : std::exchange(early_, {})) on_message(from, content);
  }

  void check_thread() {
    if (phase_ == phase::left) return;
    rounds_.excuse(self_.id(), thread_.is_in_section(now_), phase_ == phase::seated);
    if (thread_.hangs(now_)) {
      if (shape_.restart_processes) io_->report(hang_event(rounds_.place(), self_));
      leave("its training thread hangs; " + fault_.cause);
    } else if (thread_.is_late_to_join(now_)) {
      abandon(generation_, fault_kind::stalled, "its training thread has not come to join");
    }
  }

  void check_patience() {
    if (phase_ == phase::left) return;
    if (phase_ == phase::seated || phase_ == phase::parked) {
      backoff_.renew();
    } else if (backoff_.is_exhausted(now_)) {
      fail(error{fmt::format("no generation in {:g} s: {}", shape_.regroup_timeout.count(),
                             backoff_.obstacle())});
    } else if (backoff_.should_complain(now_)) {
      io_->report({"waiting", generation_, {{"cause", backoff_.obstacle()}}});
    }
  }

  // Being asked for a place.

  void handle(process_id from, const hello& greeting) {
    if (defer(from, greeting) || greeting.generation > generation_) return;
    const bool is_current = greeting.generation == generation_;
    const auto& place = rounds_.place();
    const auto* newcomer = unasked_sender(from, greeting);
    const bool gathers = is_current && (phase_ == phase::gathering || phase_ == phase::following);
    if (gathers && newcomer != nullptr) io_->send(newcomer->control, heartbeat{});
    if (gathers && phase_ == phase::gathering) {
      if (const auto where = candidate_->hear(from, greeting, now_)) peers_.watch(*where, now_);
      try_to_seal();
    } else if (gathers && (newcomer != nullptr || relay_.wards().contains(from))) {
      if (newcomer != nullptr) relay_.admit(*newcomer);
      peers_.watch(relay_.wards().at(from), now_);
      if (relay_.note(greeting.attendees.at(0))) report_wards();
    } else if (is_seated_in(greeting.generation) && place.is_coordinator()) {
      if (!greeting.newcomers.empty() || place.has_member(from))
        return park_all(greeting.newcomers);
      io_->send({from}, generation_ended{greeting.generation});
    } else if (phase_ != phase::closing) {
      io_->send({from}, generation_ended{greeting.generation});
    }
  }

  void park_all(const std::vector<process>& newcomers) {
    for (const auto& each : newcomers) {
      if (!rounds_.place().has_member(each.id())) park(each);
    }
  }

  void try_to_seal() try {
    auto decided = candidate_->decide(now_);
    if (!decided) {
      if (candidate_->roll().is_complete(now_)) backoff_.note(candidate_->obstacle());
      return;
    }
    decided_ = std::move(*decided);
    phase_ = phase::sealing;
    io_->try_seal(decided_);
  } catch (const config_error& misfit) {
    refuse({fault_kind::refused, 0, misfit.what()});
  }

  void refuse(const fault& why) {
    dismiss_followers(why);
    fail(config_error{why.cause});
  }

  void park(const process& spare) {
    io_->send(spare.control, view_update{static_cast<const membership_view&>(rounds_.place())});
    spares_[spare.id()] = spare;
    peers_.watch(spare.control, now_);
  }

  void handle(process_id /*from*/, const save_request& order) {
    if (order.generation == generation_ && phase_ == phase::following) io_->must_save(order);
  }

  // In a generation.

  void beat() {
    for (const auto& peer : peers_.watched()) io_->send(peer, rounds_.heartbeat_for(peer.id));
    if (phase_ == phase::gathering ||
        (phase_ == phase::seated && rounds_.place().is_coordinator())) {
      io_->beat(phase_ == phase::gathering ? candidate_->sign_of_life()
                                           : beat_record{generation_, self_});
      request_survey();  // A successor's summons may not get through.
    }
    if (std::exchange(must_record_finish_, false)) io_->record_finish(generation_);
  }

  void handle(process_id from, const heartbeat& sign) {
    if (phase_ == phase::seated && rounds_.place().is_neighbour(from)) {
      rounds_.excuse(from, sign.excused, true);
    }
  }

  void handle(process_id from, const ballot& vote) {
    if (!is_seated_in(vote.generation)) return;
    auto all = rounds_.collect(from, vote);
    if (!all) return;
    const bool grows = rounds_.kind() == round_kind::step && !all->votes.busy &&
                       rank_assignment::could_grow(shape_, rounds_.place(), spares_);
    for (const auto& [id, spare] : spares_) all->votes.count_spare(spare.host);
    const bool is_last = grows || all->votes.ends_generation;
    handle(self_.id(), verdict{std::move(*all), is_last});
  }

  void handle(process_id /*from*/, const verdict& result) {
    // After a hello, the claimant settles the vote from what the hello said.
    if (result.generation != generation_ || !rounds_.accept(result)) return;
    if (result.last && phase_ == phase::seated) end_generation({});
    if (rounds_.kind() == round_kind::finish) {
      const bool undisturbed = std::exchange(phase_, phase::closing) == phase::seated;
      if (!undisturbed || rounds_.place().is_coordinator()) io_->record_finish(generation_);
    }
    io_->settled(result.votes);
  }

  // Ending.

  void handle(process_id from, const generation_ended& end) {
    if (end.generation != generation_) return;
    if (phase_ == phase::parked || phase_ == phase::following) {
      if (from != leader_.id) return;
      end.why.kind == fault_kind::refused ? refuse(end.why) : give_up_on_leader();
    } else if (phase_ == phase::seated || phase_ == phase::closing) {
      if (end.why.kind != fault_kind::none) end_generation(end.why, from);
    }
  }

  void handle(process_id /*from*/, const job_complete& goodbye) {
    if (goodbye.generation == generation_) bid_farewell();
  }

  void lose_neighbour(process_id peer, const std::string& why, bool is_dead) {
    const auto cause = fmt::format("lost rank {}: {}", rounds_.place().rank_of(peer), why);
    end_generation({is_dead ? fault_kind::died : fault_kind::silent, peer, cause});
  }

  /// Whether this process stays in the job.
  bool announce_end(const fault& why, process_id informant = 0) {
    fault_ = why;
    if (why.kind == fault_kind::stalled && !rounds_.is_waiting())
      thread_.on_stall(generation_, now_);
    rounds_.end(why, informant);
    if (!shape_.restart_processes || thread_.is_suspect()) return true;
    phase_ = phase::left;
    if (why.kind != fault_kind::none) leave("restarting; " + why.cause);
    return false;
  }

  void end_generation(const fault& why, process_id informant = 0) {
    // Everybody has voted to finish. All that a fault can still prevent is the record.
    if (phase_ == phase::closing) return io_->record_finish(generation_);
    if (announce_end(why, informant)) seek(my_turn());
  }

  void bid_farewell() {
    if (generation_ == rounds_.place().generation) rounds_.tell_children(job_complete{generation_});
    for (const auto& [id, spare] : spares_) io_->send(spare.control, job_complete{generation_});
    finish();
  }

  void leave(const std::string& why) {
    dismiss_followers();
    phase_ = phase::left;
    io_->must_restart(why);
  }

  void finish() {
    phase_ = phase::left;
    io_->finished();
  }

  template <class Error>
  void fail(Error why) {
    phase_ = phase::left;
    io_->failed(std::make_exception_ptr(std::move(why)));
  }

  protocol_io* io_;
  process self_;
  job_shape shape_;
  std::int64_t first_generation_;  ///< Later than any checkpoint, whoever wrote it.
  election_policy election_;
  failure_detector peers_;
  join_backoff backoff_;
  instant now_;

  thread_check thread_;
  std::int64_t generation_ = 0;  ///< The newest that this process has led or asked to join.
  std::vector<std::pair<process_id, message>> early_;

  instant next_survey_;
  endpoint leader_;
  std::int64_t gave_up_on_ = 0;
  std::optional<instant> gathered_since_;  ///< In a roll call that is known to be reachable.
  join_relay relay_;

  std::int64_t claimed_ = 0;
  std::optional<candidate> candidate_;
  member_list decided_;
  std::map<process_id, process> spares_;

  tree_round rounds_;
  fault fault_;  ///< What ended the last generation.

  int waits_for_doormen_ = 0;
  phase phase_ = phase::seeking;
  bool surveying_ = false;
  bool yields_ = false;  ///< It waits out a claimant that it cannot reach.
  bool must_record_finish_ = false;
};

}  // namespace stint::detail
