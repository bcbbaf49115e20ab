#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/elastic/detail/admission.hpp>
#include <stint/elastic/detail/announcements.hpp>
#include <stint/elastic/detail/ballot_box.hpp>
#include <stint/elastic/detail/liveness.hpp>
#include <stint/elastic/detail/patience.hpp>
#include <stint/elastic/detail/protocol_io.hpp>
#include <stint/elastic/detail/roll_call.hpp>
#include <stint/elastic/detail/voter.hpp>

namespace stint::detail {

/// One process's side of membership and voting, as a state machine with no I/O and no clock of
/// its own. `docs/elasticity.md` gives the rules and the faults that each one closes.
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
        admission_{self, shape},
        peers_{shape.heartbeat_timeout},
        patience_{shape} {}

  /// Call before each input.
  protocol& at(instant now) {
    now_ = now;
    return *this;
  }

  // From the training thread.

  /// Answered by `settled`, however many faults come between.
  void vote(std::int64_t generation, round_kind kind, const std::string& answer) {
    if (!is_seated_in(generation)) return io_->settled(std::nullopt);
    voter_.cast(generation, box_->round(), kind);
    handle(self_.id(), ballot{generation, box_->round(), tally::of(rank_, answer)});
  }

  void abandon(std::int64_t generation, const std::string& cause) {
    if (!is_seated_in(generation)) return;
    end_generation({fault_kind::reported, 0, fmt::format("rank {}: {}", rank_, cause)});
  }

  // From the network.

  void on_message(process_id from, const message& content) {
    if (phase_ == phase::left) return;
    peers_.heard(from, now_);
    std::visit([&](const auto& each) { this->handle(from, each); }, content);
  }

  void on_lost(process_id peer, const std::string& why, fault_kind kind = fault_kind::died) {
    peers_.forget(peer);
    spares_.erase(peer);
    if (phase_ == phase::gathering) {
      roll_call_->remove(peer);
      try_to_seal();
    } else if (phase_ == phase::seated || phase_ == phase::closing) {
      const auto rank = roster_.rank_of(peer);
      if (rank) end_generation({kind, peer, fmt::format("lost rank {}: {}", *rank, why)});
    } else if (peer == leader_ && (phase_ == phase::following || phase_ == phase::parked)) {
      gave_up_on_ = generation_;
      patience_.note("cannot reach the coordinator: " + why);
      seek_after_pause();
    }
  }

  void on_tick() {
    if (phase_ == phase::left) return;
    for (const auto peer : peers_.silent(now_)) {
      on_lost(peer, fmt::format("silent for {:g} s", shape_.heartbeat_timeout.count()),
              fault_kind::silent);
    }
    if (peers_.beat_is_due(now_)) beat();
    if (phase_ == phase::seeking && now_ >= next_survey_) request_survey();
    if (phase_ == phase::gathering) try_to_seal();
    if (phase_ == phase::seated) check_for_hang();
    check_patience();
  }

  // From the store.

  void on_survey(const survey& run) {
    surveying_ = false;
    if (phase_ != phase::seeking && phase_ != phase::gathering) return;
    if (const auto difference = admission_.refusal(run)) {
      return fail(config_error{"the run directory is in use by another job: " + *difference});
    }
    if (admission_.job_is_complete(run)) return finish();
    const auto newest = run.newest ? run.newest->generation : 0;
    if (phase_ == phase::gathering) {
      if (newest > generation_) seek(seconds{0});
    } else if (newest >= generation_ && admission_.may_claim(run, gave_up_on_, now_)) {
      phase_ = phase::claiming;
      claimed_ = std::max(newest + 1, first_generation_);
      io_->try_claim(admission_.claim_for(claimed_));
    } else if (newest >= generation_ && run.newest && admission_.is_compatible(*run.newest) &&
               run.newest->coordinator.id() != self_.id()) {
      follow(newest, run.newest->coordinator);
    } else {
      seek_after_pause();
    }
  }

  /// `previous` is there if the claim won.
  void on_claimed(std::int64_t generation, std::optional<roster> previous) {
    if (phase_ != phase::claiming || generation != claimed_) return;
    if (!previous) return seek(seconds{0});
    generation_ = generation;
    phase_ = phase::gathering;
    fault_is_announced_ = false;
    const auto suspect = fault_.kind == fault_kind::silent ? fault_.culprit : 0;
    roll_call_.emplace(shape_, std::move(*previous), my_hello(), suspect, now_);
    summon_everybody();
    replay_early_messages();
    if (phase_ == phase::gathering) try_to_seal();
  }

  void on_sealed(std::int64_t generation, bool won) {
    if (phase_ != phase::sealing || generation != generation_) return;
    if (!won) return seek(seconds{0});
    io_->report(generation_event(decision_.sealed, shape_.ranks));
    send_to_members(decision_.sealed, decision_);
    take_place(decision_);
    for (const auto& spare : decision_.sealed.spares) park(spare);
  }

  void on_finish_recorded() {
    if (phase_ != phase::closing) return;
    if (rank_ == roster_.coordinator) {
      send_to_members(roster_, farewell{generation_});
      for (const auto& [id, spare] : spares_) io_->send(spare.control, farewell{generation_});
    }
    finish();
  }

  /// An error says nothing about the records, so the only way on is to read them again.
  void on_store_error(const std::string& why) {
    surveying_ = false;
    patience_.note(why);
    if (phase_ == phase::closing) return fail(storage_error{why});
    if (phase_ == phase::seeking || phase_ == phase::claiming || phase_ == phase::sealing) {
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

  /// Members claim in turn, so that usually only one does.
  static constexpr seconds claim_stagger{0.05};

  bool is_seated_in(std::int64_t generation) const {
    return phase_ == phase::seated && generation == generation_;
  }

  tree_place place() const { return {roster_, rank_, shape_.fan_out}; }
  hello my_hello() const { return {generation_, self_, voter_.last_verdict()}; }

  void send_to(const std::vector<int>& ranks, const message& content) {
    for (const int rank : ranks) io_->send(roster_.at(rank).who.control, content);
  }

  void send_to_members(const roster& all, const message& content) {
    for (const auto& each : all.members) {
      if (each.who.id() != self_.id()) io_->send(each.who.control, content);
    }
  }

  // Finding a generation.

  void seek(seconds delay) {
    phase_ = phase::seeking;
    peers_.forget_all();
    next_survey_ = deadline_after(delay, now_);
    if (delay <= seconds{0}) request_survey();
  }

  void seek_after_pause() { seek(patience_.next_pause()); }

  void request_survey() {
    if (!std::exchange(surveying_, true)) io_->take_survey();
  }

  void follow(std::int64_t generation, const process& coordinator) {
    generation_ = generation;
    phase_ = phase::following;
    leader_ = coordinator.id();
    patience_.note({});
    release_spares();
    peers_.forget_all();
    peers_.watch(coordinator.control, now_);
    io_->send(coordinator.control, my_hello());
  }

  void handle(process_id /*from*/, const summons& call) {
    if (call.generation <= generation_) return;
    if (phase_ == phase::closing) return end_generation({});
    if (phase_ == phase::seated) {
      announce_end({fault_kind::reported, 0, "another member began the next generation"});
    }
    follow(call.generation, call.coordinator);
  }

  void handle(process_id /*from*/, const welcome& answer) {
    if (phase_ == phase::following && answer.sealed.generation == generation_) take_place(answer);
  }

  void take_place(const welcome& answer) {
    if (voter_.is_waiting()) io_->settled(voter_.settle(answer.settlement));
    roster_ = answer.sealed;
    fault_ = {};
    patience_.renew();
    const auto rank = roster_.rank_of(self_.id());
    phase_ = rank ? phase::seated : phase::parked;
    if (rank) {
      rank_ = *rank;
      box_.emplace(roster_, rank_, shape_.fan_out);
      peers_.forget_all();
      for (const int each : place().neighbours()) peers_.watch(roster_.at(each).who.control, now_);
      send_to(place().neighbours(), heartbeat{});  // Opens the links, so that a death shows.
      io_->seated(roster_, rank_);
    }
    replay_early_messages();
  }

  /// A peer can learn of a generation before this process does.
  template <class Message>
  bool defer(process_id from, const Message& content) {
    const auto generation = content.generation;
    const bool early =
        phase_ == phase::claiming
            ? generation == claimed_
            : generation == generation_ && (phase_ == phase::following || phase_ == phase::sealing);
    if (early) early_.emplace_back([this, from, content] { handle(from, content); });
    return early;
  }

  void replay_early_messages() {
    for (const auto& replay : std::exchange(early_, {})) replay();
  }

  void check_patience() {
    if (phase_ == phase::seated || phase_ == phase::parked) {
      patience_.renew();
    } else if (patience_.is_exhausted(now_)) {
      fail(error{fmt::format("no generation in {:g} s: {}", shape_.regroup_timeout.count(),
                             patience_.obstacle())});
    } else if (patience_.should_complain(now_)) {
      io_->report({"waiting", generation_, {{"cause", patience_.obstacle()}}});
    }
  }

  // Coordinating.

  void summon_everybody() {
    const summons call{generation_, self_};
    send_to_members(roll_call_->previous(), call);
    for (const auto& spare : roll_call_->previous().spares) spares_[spare.id()] = spare;
    spares_.erase(self_.id());
    for (const auto& [id, spare] : std::exchange(spares_, {})) {
      if (roll_call_->previous().rank_of(id)) continue;
      roll_call_->await_spare(id);
      io_->send(spare.control, call);
    }
  }

  void handle(process_id from, const hello& greeting) {
    if (defer(from, greeting) || greeting.generation > generation_) return;
    // Or one who read the records just before they changed would wait for a heartbeat timeout.
    if (greeting.generation < generation_) {
      return io_->send(greeting.who.control, over{greeting.generation});
    }
    if (phase_ == phase::gathering) {
      roll_call_->add(greeting);
      peers_.watch(greeting.who.control, now_);
      try_to_seal();
    } else if (phase_ == phase::seated && !roster_.rank_of(from)) {
      park(greeting.who);
    } else if (phase_ != phase::closing) {
      io_->send(greeting.who.control, over{generation_});
    }
  }

  void try_to_seal() {
    if (!roll_call_->is_complete(now_)) return;
    if (!std::exchange(fault_is_announced_, true)) {
      if (auto news = fault_event(*roll_call_, fault_)) io_->report(std::move(*news));
    }
    auto decided = roll_call_->conclude(now_);
    if (!decided) {
      patience_.note(
          fmt::format("only {} of {} ranks are here", roll_call_->present(), shape_.ranks));
      return;
    }
    decision_ = std::move(*decided);
    phase_ = phase::sealing;
    io_->try_seal(decision_.sealed);
  }

  void park(const process& spare) {
    io_->send(spare.control, decision_);
    if (phase_ != phase::seated) return io_->send(spare.control, over{generation_});
    spares_[spare.id()] = spare;
    peers_.watch(spare.control, now_);
  }

  void release_spares() {
    for (const auto& [id, spare] : std::exchange(spares_, {})) {
      io_->send(spare.control, over{roster_.generation});
    }
  }

  void beat() {
    for (const auto& peer : peers_.watched()) io_->send(peer, heartbeat{});
    if (phase_ == phase::gathering) request_survey();
    if (phase_ == phase::gathering || (phase_ == phase::seated && rank_ == roster_.coordinator)) {
      io_->beat();
    }
  }

  static void handle(process_id /*from*/, const heartbeat& /*nothing*/) {}

  // Voting.

  void handle(process_id from, const ballot& vote) {
    if (defer(from, vote) || !is_seated_in(vote.generation)) return;
    auto subtree = box_->add(roster_.rank_of(from).value_or(-1), vote, now_);
    if (!subtree) return;
    if (const auto parent = place().parent()) return send_to({*parent}, *subtree);
    const bool can_grow = shape_.usable(roster_.members.size() + spares_.size()) > roster_.size();
    handle(self_.id(), verdict{std::move(*subtree), can_grow && voter_.kind() == round_kind::step});
  }

  void handle(process_id /*from*/, const verdict& result) {
    // After a hello, the coordinator settles the vote from what the hello said.
    if (result.generation != generation_ || !voter_.accept(result)) return;
    send_to(place().children(), result);
    box_->next_round();
    if (result.last && phase_ == phase::seated) end_generation({});
    if (voter_.kind() == round_kind::finish) {
      const bool undisturbed = std::exchange(phase_, phase::closing) == phase::seated;
      if (!undisturbed || rank_ == roster_.coordinator) io_->record_finish(generation_);
    }
    io_->settled(result.votes);
  }

  void check_for_hang() {
    if (const auto rank = box_->overdue(now_, shape_.hang_timeout)) {
      end_generation({fault_kind::hung, roster_.at(*rank).who.id(),
                      fmt::format("rank {} kept the others waiting for {:g} s", *rank,
                                  shape_.hang_timeout.count())});
    }
  }

  // Ending.

  void handle(process_id from, const over& end) {
    if (end.generation != generation_) return;
    if (from == leader_ && (phase_ == phase::parked || phase_ == phase::following)) {
      gave_up_on_ = generation_;
      seek_after_pause();
    } else if (!defer(from, end) && end.why.kind != fault_kind::none &&
               (phase_ == phase::seated || phase_ == phase::closing)) {
      end_generation(end.why);
    }
  }

  void handle(process_id /*from*/, const farewell& goodbye) {
    if (goodbye.generation == roster_.generation) finish();
  }

  void announce_end(const fault& why) {
    fault_ = why;
    io_->ended(generation_, why);
    if (why.kind != fault_kind::none) send_to(place().neighbours(), over{generation_, why});
  }

  void end_generation(const fault& why) {
    // Everybody has voted to finish. All that a fault can still prevent is the record.
    if (phase_ == phase::closing) return io_->record_finish(generation_);
    announce_end(why);
    if (why.kind == fault_kind::hung && why.culprit == self_.id()) {
      phase_ = phase::left;
      return io_->evicted(why.cause);
    }
    const bool root_is_lost = roster_.at(roster_.coordinator).who.id() == why.culprit;
    const auto turn = static_cast<unsigned>(std::max(0, place().index() - (root_is_lost ? 1 : 0)));
    seek(claim_stagger * std::bit_width(turn));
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
  admission admission_;
  liveness peers_;
  patience patience_;
  instant now_;

  phase phase_ = phase::seeking;
  std::int64_t generation_ = 0;  ///< The newest that this process has led or asked to join.
  std::vector<std::function<void()>> early_;

  bool surveying_ = false;
  instant next_survey_;
  process_id leader_ = 0;
  std::int64_t gave_up_on_ = 0;

  std::int64_t claimed_ = 0;
  std::optional<roll_call> roll_call_;
  bool fault_is_announced_ = false;
  welcome decision_;
  std::map<process_id, process> spares_;

  roster roster_;
  int rank_ = 0;
  std::optional<ballot_box> box_;
  voter voter_;
  fault fault_;  ///< What ended the last generation.
};

}  // namespace stint::detail
