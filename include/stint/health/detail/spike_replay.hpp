#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/moves.hpp>
#include <stint/elastic/detail/roles.hpp>
#include <stint/health/detail/spike_detector.hpp>
#include <stint/health/detail/suspects.hpp>

namespace stint::detail {

/// What all ranks know of the step that is being replayed.
struct replayed_step {
  enum class purpose : std::uint8_t {
    repeat,   ///< Does the spike recur on the same hardware?
    confirm,  ///< It has not. Does the step give the same bits twice?
    move,     ///< It has. Does it recur with a spare in the suspect's place?
  };

  int attempts = 0;  ///< 0 if no step is being replayed.
  std::int64_t step = 0;
  int ranks = 0;
  purpose next = purpose::repeat;
  int suspect = -1;        ///< A replica.
  bool had_spare = false;  ///< At the spike. A spare takes a moment to find the next generation.

  // Of a suspect that has made way for a spare.
  double limit = 0;  ///< Of its local loss.
  std::string strike{};
  std::string host{};
  int pid = 0;
};

template <class Io>
void fields(Io io, replayed_step& replayed) {
  io("attempts", replayed.attempts);
  io("step", replayed.step);
  io("ranks", replayed.ranks);
  io("next", replayed.next);
  io("suspect", replayed.suspect);
  io("had_spare", replayed.had_spare);
  io("limit", replayed.limit);
  io("strike", replayed.strike);
  io("host", replayed.host);
  io("pid", replayed.pid);
}

/// Has a step with a spike in its loss or its metrics computed again before it is applied, and
/// tells bad data from bad hardware by what comes out.
///
/// Each attempt is a generation, so the program repeats the step as it would after a fault. Sums
/// over the ranks show whether a spike recurs, but only the ranks' local losses show whose it is. A
/// replica is suspected only if all others give the same bits in every attempt.
class spike_replay {
 public:
  /// What the job has to do about a step.
  struct decision {
    bool repeats = false;
    bool makes_way = false;  ///< This process leaves its rank to a spare.
    std::optional<wrong_result> own{};
  };

  spike_replay(job_context& job, const suspects& judge, bool is_on)
      : job_{&job}, suspects_{&judge}, is_on_{is_on && !job.rules.restart_processes} {}

  /// A rank's numbers may depend on its share of the batch.
  void begin_generation(const generation_state& gen) {
    const position now{gen.view.rank(), gen.view.size};
    if (std::exchange(place_, now) == now) return;
    series_.clear();
    local_series_ = {};
    reference_.reset();
  }

  bool is_replaying() const { return open_.attempts > 0; }

  void before_vote(const generation_state& gen, const step_report& report, step_vote& mine) {
    numbers_.assign(1, report.loss.value_or(0));
    numbers_.insert(numbers_.end(), report.metrics.begin(), report.metrics.end());
    series_.resize(std::max(series_.size(), numbers_.size()));
    local_ = report.local_loss.value_or(numbers_[0]);
    if (gen.step() > open_.step) open_ = {};

    const bool is_open = open_.attempts > 0 && open_.step == gen.step();
    is_usual_ = gen.steps_made > 0 || !gen.healing.changes_first_shares();
    const bool spikes = (is_open || (is_on_ && is_usual_ && credit_ >= 1)) && has_spike();
    mine.raise(is_repeated, is_open);
    mine.raise(has_spiked, spikes);
    // The verdict must not end the generation for a newcomer, before the ranks have decided.
    if (is_open || spikes) mine.raw().busy = true;
  }

  /// Collective.
  decision after_vote(const generation_state& gen, const step_vote& vote) {
    if (vote.is_raised(step_vote::skip)) return {};
    if (vote.is_raised(is_repeated)) return judge(gen, vote);
    if (!vote.is_raised(has_spiked) || vote.is_raised(save_policy::may_depart)) return {};
    open_ = {.attempts = 1,
             .step = gen.step(),
             .ranks = gen.view.size,
             .had_spare = vote.raw().spares > 0};
    reference_ = local_;
    begun_ = clock::now();
    credit_ = std::max(credit_ - 1, 0.0);
    return {.repeats = true};
  }

  static bool is_replay(const step_vote& vote) { return vote.is_raised(is_repeated); }

  /// Collective. For a replay whose spike has been explained otherwise.
  void end_for_corruption(const generation_state& gen) {
    conclude(gen, "hardware", "the ranks' copies of the state differ");
  }

  void after_update(const committed_step& step) {
    if (step.vote.is_raised(step_vote::skip) || !is_usual_) return;
    for (std::size_t i = 0; i < numbers_.size(); ++i) series_[i].add(numbers_[i]);
    local_series_.add(local_);
    const double replays = last_took_ > step.duration ? step.duration / last_took_ : 1;
    credit_ = std::min(credit_ + share_of_time * replays, most_in_a_row);
  }

 private:
  static constexpr const char* has_spiked = "stint: a spike";
  static constexpr const char* is_repeated = "stint: a replay";
  static constexpr const char* transient = "a loss that a replay does not give again";
  static constexpr const char* persistent = "a loss that other hardware does not give";
  static constexpr int most_attempts = 6;
  static constexpr double most_in_a_row = 3;
  static constexpr double share_of_time = 0.0025;

  bool has_spike() const {
    for (std::size_t i = 0; i < numbers_.size(); ++i) {
      if (series_[i].is_spike(numbers_[i])) return true;
    }
    return false;
  }

  bool has_changed() const {
    return !reference_ ||
           std::bit_cast<std::uint64_t>(*reference_) != std::bit_cast<std::uint64_t>(local_);
  }

  decision judge(const generation_state& gen, const step_vote& vote) {
    auto& ranks = gen.ranks();
    if (open_.attempts == 0) reference_.reset();
    open_ = std::ranges::max(ranks.distinct("the replay", open_), {}, &replayed_step::attempts);
    ++open_.attempts;
    const bool is_moved = open_.next == replayed_step::purpose::move;
    const bool is_suspect = replica_of(gen).index == open_.suspect;
    const bool is_comparable = reference_ || (is_moved && is_suspect);
    if (!ranks.all("the ranks are the same", is_comparable && open_.ranks == gen.view.size))
      return conclude(gen, "unknown", "the job's ranks have changed meanwhile");
    if (open_.attempts > most_attempts) return conclude(gen, "unknown", "it comes and goes");
    if (is_moved) return judge_on_spare(gen, is_suspect);
    const bool recurs = vote.is_raised(has_spiked);
    if (open_.next == replayed_step::purpose::confirm)
      return recurs ? decision{.repeats = true} : judge_confirmation(gen, is_suspect);
    return recurs ? judge_recurrence(gen, open_.had_spare || vote.raw().spares > 0)
                  : judge_absence(gen);
  }

  decision judge_absence(const generation_state& gen) {
    const auto changed = only_replica(gen, has_changed());
    if (!changed) return conclude(gen, "unknown", "it does not recur, and no replica stands out");
    open_.next = replayed_step::purpose::confirm;
    open_.suspect = *changed;
    spiked_ = reference_.value_or(local_);
    reference_ = local_;
    return {.repeats = true};
  }

  decision judge_confirmation(const generation_state& gen, bool is_suspect) {
    if (gen.ranks().any("a local loss has changed", has_changed()))
      return conclude(gen, "unknown", "it does not recur, but the step is not deterministic");
    const auto evidence = fmt::format("its loss of step {} was {:g}, and twice {:g} in replays",
                                      gen.step() + 1, spiked_, local_);
    const auto own = weigh(gen, transient, is_suspect, evidence);
    const auto host = gen.ranks().max("the suspect's host", own ? job_->self.host() : "");
    if (host.empty())
      return conclude(gen, "unknown",
                      "it does not recur, and has followed a rank to other hardware");
    conclude(gen, "hardware", "it does not recur, and only one replica's loss has changed", host);
    return {.own = own};
  }

  decision judge_recurrence(const generation_state& gen, bool has_spare) {
    auto& ranks = gen.ranks();
    const auto odd = only_replica(gen, local_series_.is_spike(local_));
    const bool is_suspect = odd == replica_of(gen).index;
    const bool do_others_repeat = ranks.all("the others repeat", is_suspect || !has_changed());
    if (odd && do_others_repeat && replica_of(gen).count == gen.view.size) {
      if (ranks.any("a strike", is_suspect && suspects_->has_strike(gen, persistent)))
        return convict(gen, is_suspect);
      if (has_spare && can_lose_a_process(gen)) return make_way(gen, is_suspect);
    }
    return ranks.any("a local loss has changed", has_changed())
               ? conclude(gen, "unknown", "it recurs, with other numbers")
               : conclude(gen, "data", "it recurs on the same hardware");
  }

  /// For hardware that a spare has proved wrong before, and that has the only spike again.
  decision convict(const generation_state& gen, bool is_suspect) {
    const auto evidence = fmt::format(
        "it alone has a spike in step {}, and other hardware did not repeat its last one",
        gen.step() + 1);
    const auto own = weigh(gen, persistent, is_suspect, evidence);
    conclude(gen, "hardware", "it recurs on hardware that has been wrong before",
             gen.ranks().max("the suspect's host", is_suspect ? job_->self.host() : ""));
    return {.repeats = true, .own = own};
  }

  decision make_way(const generation_state& gen, bool is_suspect) {
    auto mine = open_;
    if (is_suspect) {
      mine.next = replayed_step::purpose::move;
      mine.suspect = replica_of(gen).index;
      mine.limit = local_series_.limit().value_or(local_);
      mine.strike = suspects_->marker_for(gen, persistent);
      mine.host = job_->self.host();
      mine.pid = ::getpid();
      if (auto* moves = job_->find<move_component>())
        moves->leave_rank_after_restart(gen.view.rank());
    }
    job_->saves.await_snapshot();
    open_ = std::ranges::max(gen.ranks().distinct("the suspect", mine), {}, &replayed_step::next);
    job_->events->expect_departure({open_.host, open_.pid});
    const auto cause = "a rank leaves " + open_.host + ", so that a spare replays the next step";
    gen.announce({"departure", 0, {{"step", gen.step()}, {"cause", cause}}});
    return {.repeats = true, .makes_way = is_suspect};
  }

  decision judge_on_spare(const generation_state& gen, bool has_suspects_rank) {
    auto& ranks = gen.ranks();
    // The process that has left may be back already, in its old place.
    const bool is_old = suspects_->is_against_this_hardware(gen, open_.strike);
    if (ranks.any("nothing to go by", has_suspects_rank ? is_old : has_changed()))
      return conclude(gen, "unknown", "the step could not be repeated alike on other hardware");
    if (ranks.any("the spike recurs", has_suspects_rank && local_ > open_.limit))
      return conclude(gen, "data", "it recurs on other hardware");
    if (gen.view.is_coordinator()) ignoring_store_failure([&] { job_->markers.add(open_.strike); });
    return conclude(gen, "hardware", "it recurs on one rank's hardware, and not on a spare",
                    open_.host);
  }

  /// Collective. Steps need not be deterministic, so what follows a rank does not end the job.
  std::optional<wrong_result> weigh(const generation_state& gen, const char* subject,
                                    bool is_suspect, const std::string& evidence) const {
    disagreement found{.subject = subject, .is_mistake = false};
    if (is_suspect) found.own = finding{"spike", evidence, remedy_for_arithmetic(gen.mesh())};
    return suspects_->weigh(gen, found);
  }

  decision conclude(const generation_state& gen, const std::string& cause,
                    const std::string& evidence, const std::string& host = {}) {
    event news{"stint.replay",
               0,
               {{"step", gen.step() + 1},
                {"cause", cause},
                {"evidence", evidence},
                {"attempts", std::int64_t{open_.attempts}}}};
    if (!host.empty()) news.fields["host"] = host;
    if (const auto begun = std::exchange(begun_, std::nullopt)) {
      last_took_ = elapsed_since(*begun);
      news.fields["seconds"] = last_took_.count();
    }
    gen.announce(std::move(news));
    open_ = {};
    return {};
  }

  bool can_lose_a_process(const generation_state& gen) const {
    return gen.is_state_replicated() || job_->saves.takes_snapshots();
  }

  /// Which of the groups this rank is in, through which a wrong number spreads before the sum.
  position replica_of(const generation_state& gen) const {
    const auto place_in = [&](const std::vector<axis>& axes) {
      std::vector<std::string> dividing;
      for (const auto& each : axes) {
        if (divides_model(gen.mesh(), each.name)) dividing.push_back(each.name);
      }
      return gen.mesh().across_others(dividing);
    };
    auto widest = place_in(job_->rules.axes);
    for (const auto& overlay : job_->rules.overlays)
      widest = std::ranges::min(widest, place_in(overlay), {}, &position::count);
    return widest;
  }

  /// Collective. The replica of all ranks for which it `holds`, if there is one, and also another.
  std::optional<int> only_replica(const generation_state& gen, bool holds) const {
    const auto replica = replica_of(gen);
    const auto count = gen.ranks().sum("the ranks that stand out", holds ? 1 : 0);
    if (replica.count == 1 || count == 0 || count > gen.view.size / replica.count)
      return std::nullopt;
    auto found = gen.ranks().distinct("their replicas", holds ? replica.index : -1);
    std::erase(found, -1);
    return found.size() == 1 ? std::optional{found[0]} : std::nullopt;
  }

  job_context* job_;
  const suspects* suspects_;
  bool is_on_;
  position place_{0, 0};

  std::vector<spike_detector> series_;  ///< Of the loss, and then of each metric.
  spike_detector local_series_;
  std::vector<double> numbers_;  ///< Of the step under way, in the same order.
  double local_ = 0;
  bool is_usual_ = true;  ///< Whether the step has the usual shares of the batch.

  replayed_step open_;
  std::optional<double> reference_;  ///< The local loss of an earlier attempt.
  double spiked_ = 0;                ///< That of the first.
  std::optional<instant> begun_;
  double credit_ = most_in_a_row;  ///< The replays that this rank may ask for.
  seconds last_took_{};
};

}  // namespace stint::detail
