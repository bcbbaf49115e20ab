#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/elastic/detail/moves.hpp>
#include <stint/health/detail/straggler_watch.hpp>
#include <stint/health/finding.hpp>

namespace stint::detail {

/// A marker which says that some hardware was slow in some place. One without hardware says that
/// the place is slow on any.
struct slowness_record {
  static constexpr const char* prefix = "slow@";

  int rank = -1;  ///< Negative if only being the coordinator matters.
  bool is_coordinator = false;
  int percent = 100;       ///< Of its peers' time.
  std::string hardware{};  ///< A node and a local rank, escaped.

  static std::optional<slowness_record> parse(const std::string& rest) {
    const auto words = separated_by('@', rest);
    if (words.size() != 4) return std::nullopt;
    return slowness_record{leading_integer<int>(words[0]), words[1] == "1",
                           leading_integer<int>(words[2]), words[3]};
  }

  std::string marker() const {
    return fmt::format("{}{}@{:d}@{}@{}", prefix, rank, is_coordinator, percent, hardware);
  }

  std::string name() const {
    if (rank < 0) return "the coordinator";
    return fmt::format("rank {}{}", rank, is_coordinator ? ", the coordinator," : "");
  }

  bool has_place_of(const slowness_record& other) const {
    return rank == other.rank || (is_coordinator && other.is_coordinator);
  }
};

/// The part of the health component that decides whether a straggler's slowness is its hardware's
/// or the program's.
///
/// A process that is slow leaves a `slowness_record` and asks for another rank. A trial follows,
/// for it and for its successor in the old place. The hardware is blamed only if the process is
/// slow again while its successor is not. If the successor is slow, the place is excused.
class straggler_blame {
 public:
  /// The store is written on `background`.
  straggler_blame(job_context& job, double factor, std::shared_ptr<serial_executor> background)
      : job_{&job}, factor_{factor}, background_{std::move(background)} {}

  void begin_generation(const generation_state& gen, const std::vector<std::string>& markers) {
    const auto& self = job_->self;
    now_ = {{gen.view.rank(), gen.view.is_coordinator(), 100,
             run_markers::escaped(self.node + "/" + std::to_string(self.local_rank))}};
    for (const auto& rest : run_markers::with_prefix(markers, slowness_record::prefix)) {
      const auto record = slowness_record::parse(rest);
      if (!record) continue;
      ++now_.records;
      if (record->hardware == now_.here.hardware) {
        now_.own = record;
      } else if (record->has_place_of(now_.here) && record->hardware.empty()) {
        now_.excused_percent = std::max(now_.excused_percent, record->percent);
      } else if (record->has_place_of(now_.here)) {
        now_.inherited = record;
      }
    }
    restart_watch();
  }

  void before_vote(step_vote& mine) const {
    if (now_.inherited && !is_proven_ && watch_.was_late()) mine.raise(flag_of(*now_.inherited));
  }

  /// Goes by the times that the metrics have put in the vote.
  std::optional<finding> after_update(const generation_state& gen, const committed_step& step) {
    // Giving a host's rank away pays only if another can take it.
    const auto& spares = step.vote.raw().spare_hosts;
    const bool has_substitute = std::ssize(spares) > std::ranges::count(spares, job_->self.host());
    auto* moves = now_.is_recorded->exchange(false) ? job_->find<move_component>() : nullptr;
    if (moves != nullptr && has_substitute && !moves->moves_survivors()) {
      moves->leave_rank_after_restart(gen.view.rank());
      return finding{"straggler", now_.evidence + ", so a spare takes its rank", remedy::restart};
    }
    if (moves != nullptr) moves->leave_rank(gen.view.rank(), now_.evidence);
    if (now_.own && step.vote.is_raised(flag_of(*now_.own))) ++now_.successor_late;

    const auto& own = step.own_vote.raw().samples;
    const auto& all = step.vote.raw().samples;
    const auto peers = own.empty() ? all.end() : all.find(own.begin()->first);
    if (peers == all.end()) return std::nullopt;
    const auto bucket = own.begin()->second.begin()->first;
    if (has_substitute && std::exchange(awaits_substitute_, false)) restart_watch();

    pause_ = std::max<std::int64_t>(pause_ - 1, 0);
    ++now_.judged;
    const auto usual = watch_.note(bucket, peers->second);
    now_.unnamed = watch_.is_named() ? 0 : now_.unnamed + 1;
    if (now_.unnamed == longest_trial) acquit();
    if (!usual) return std::nullopt;
    now_.here.percent = static_cast<int>(std::min(100 * (time_of(bucket) / *usual), 1e6));
    now_.evidence = fmt::format("it computes for {:.1f} ms where its peers take {:.1f} ms",
                                1e3 * time_of(bucket).count(), 1e3 * usual->count());
    const histogram slower{peers->second.upper_bound(bucket), peers->second.end()};
    return judge(gen, has_substitute, total_of(slower) < most_at_once);
  }

 private:
  static constexpr std::size_t trial_window = 20;
  static constexpr std::int64_t longest_trial = 64;
  // Each rank is sent all markers, so their number is bounded.
  static constexpr int most_at_once = 16;
  static constexpr int most_records = 256;

  /// What holds for one generation. The counts are of steps in which this rank was compared.
  struct trial {
    slowness_record here{};
    std::optional<slowness_record> own{};        ///< This hardware's.
    std::optional<slowness_record> inherited{};  ///< Of other hardware that was in this place.
    int excused_percent = 100;
    int records = 0;
    std::int64_t judged = 0;
    std::int64_t unnamed = 0;  ///< In a row.
    std::int64_t successor_late = 0;
    std::string evidence{};
    std::shared_ptr<std::atomic<bool>> is_recorded = std::make_shared<std::atomic<bool>>(false);
  };

  static std::string flag_of(const slowness_record& record) { return "stint: " + record.marker(); }

  void restart_watch() {
    const bool is_trial = now_.own || now_.inherited || is_proven_;
    watch_ = straggler_watch{factor_ * now_.excused_percent / 100,
                             is_trial ? trial_window : straggler_watch::usual_window};
  }

  /// This rank has just been found slow.
  std::optional<finding> judge(const generation_state& gen, bool has_substitute,
                               bool is_among_slowest) {
    const auto own = now_.own;
    const auto inherited = now_.inherited;
    end_trial();
    const bool has_moved = own && !own->has_place_of(now_.here);
    if (is_proven_ || (has_moved && !inherited && 2 * now_.successor_late < now_.judged)) {
      is_proven_ = true;
      awaits_substitute_ = !has_substitute;
      return finding{"straggler", now_.evidence + ", and was slow as another rank too",
                     has_substitute ? remedy::evict : remedy::ignore};
    }
    if (inherited && !own) {
      excuse(gen, *inherited);
    } else if (!own && pause_ == 0 && is_among_slowest && now_.records < most_records) {
      ask_to_move();
    }
    restart_watch();
    if (!own || own->rank != now_.here.rank) return std::nullopt;
    return finding{"straggler", now_.evidence + ", and no other rank could be found for it"};
  }

  /// Moves that prove nothing become ever rarer.
  void ask_to_move() {
    pause_ = next_pause_;
    next_pause_ = std::min(2 * next_pause_, std::int64_t{1} << 20U);
    background_->post(
        [markers = job_->markers, name = now_.here.marker(), done = now_.is_recorded] {
          failure_of([&] { markers.add(name), *done = true; });
        });
  }

  void excuse(const generation_state& gen, const slowness_record& inherited) {
    const bool is_rank = inherited.rank == now_.here.rank;
    const slowness_record place{is_rank ? now_.here.rank : -1,
                                inherited.is_coordinator && now_.here.is_coordinator,
                                now_.here.percent};
    background_->post([markers = job_->markers, name = place.marker()] {
      failure_of([&] { markers.add(name); });
    });
    if (std::exchange(now_.excused_percent, place.percent) > 100) return;
    const auto cause = fmt::format(
        "{} is slow on any hardware, so the program gives it more work and no host is blamed: {}",
        place.name(), now_.evidence);
    job_->events->record({"warning", gen.number(), {{"cause", cause}}});
  }

  /// This rank has not been slow for a while.
  void acquit() {
    if (!now_.own && !now_.inherited && !is_proven_) return;
    is_proven_ = awaits_substitute_ = false;
    end_trial();
    restart_watch();
  }

  /// Either side removes the record, since the other may have left the job.
  void end_trial() {
    for (auto* each : {&now_.own, &now_.inherited}) {
      const auto record = std::exchange(*each, std::nullopt);
      if (!record) continue;
      background_->post([markers = job_->markers, name = record->marker()] {
        failure_of([&] { markers.remove(name); });
      });
    }
  }

  job_context* job_;
  double factor_;
  std::shared_ptr<serial_executor> background_;
  trial now_;
  straggler_watch watch_{factor_};
  bool is_proven_ = false;
  bool awaits_substitute_ = false;
  std::int64_t pause_ = 0;  ///< Until it may ask to move again.
  std::int64_t next_pause_ = 128;
};

}  // namespace stint::detail
