#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/moves.hpp>
#include <stint/health/detail/links/link_probe.hpp>
#include <stint/health/detail/links/wait_watch.hpp>
#include <stint/health/options.hpp>

namespace stint::detail {

/// What a probe leaves to one rank, about the link from its host to `peer`.
struct link_task {
  enum class response : std::uint8_t {
    none,
    avoid,
    avoid_or_leave_out,  ///< The second, if avoiding has been tried.
    leave_out,
  };

  std::string peer{};
  std::string evidence{};
  response wanted = response::none;
  std::optional<remedy> advice{};  ///< Set on the rank that makes the finding.
};

template <class Io>
void fields(Io io, link_task& task) {
  io("peer", task.peer);
  io("evidence", task.evidence);
  io("wanted", task.wanted);
  io("advice", task.advice);
}

/// The part of the health component that finds slow and dead links between hosts, and moves the job
/// off them. Long waits for collectives, or a fault without a culprit, lead to a `link_probe`. One
/// end of each bad link then asks the `move_component` to avoid the other. A healthy step adds
/// nothing to the vote.
class link_monitor {
 public:
  link_monitor(job_context& job, const health_options& setup, std::function<void(finding)> report)
      : job_{&job},
        factor_{setup.slow_link_factor},
        retry_{setup.link_retry},
        report_{std::move(report)} {}

  /// Collective. A dead link would hang the ranks as they connect, so it is looked for first.
  void after_join(generation_state& gen) {
    waits_.forget_recent();
    moves_ = job_->find<move_component>();
    // Between two hosts, a dead link is a partition, and a slow one has none to be compared with.
    can_compare_ = gen.view.hosts >= 3 && moves_ != nullptr;
    if (!gen.view.links.are_suspect || !can_compare_) return;
    until_fault([&] {
      if (probe(gen, {.attempt = job_->restarts.generations_without_step() - 1}))
        moves_->regroup_now(gen);
    });
  }

  void after_restore(restored_from source) {
    if (source == restored_from::initial_values || source == restored_from::checkpoint)
      waits_.distrust_first_waits();
  }

  void before_vote(step_vote& mine) const { mine.raise(is_wanted, waits_.wants_probe()); }

  /// Collective.
  void after_update(generation_state& gen, const committed_step& step) {
    if (!step.vote.is_raised(is_wanted)) return note_waits(gen, step);
    if (job_->is_stopping() || gen.link->end()) return;
    until_fault([&] {
      const auto begun = clock::now();
      const int lost = gen.ranks().max("the waits' cost", int(100 * waits_.lost_share()));
      probe(gen, {0, true, lost / 100.0}) ? waits_.expect_recovery()
                                          : waits_.accept(elapsed_since(begun));
    });
  }

 private:
  static constexpr const char* is_wanted = "stint: the waits are long";

  struct occasion {
    int attempt = 0;  ///< As for `link_survey`.
    bool measures_rates = false;
    double lost_share = 0;  ///< Of a step, since the waits have risen.
  };

  /// The generation's next call throws again, and the other components keep their hooks.
  static void until_fault(const std::function<void()>& action) try {
    action();
  } catch (const regroup&) {  // NOLINT(bugprone-empty-catch)
  }

  void note_waits(const generation_state& gen, const committed_step& step) {
    if (factor_ <= 0 || !can_compare_) return;
    const auto note = [&](seconds waited) {
      waits_.note(std::max(waited - lead_over_slowest(step), seconds{}), step.duration);
    };
    if (step.report.compute) {
      note(step.duration - *step.report.compute - step.report.data_wait);
    } else if (gen.on_stream) {
      note(gen.on_stream->waited());
    }
  }

  /// By how much the slowest rank's own time exceeds this one's. No link explains that wait.
  static seconds lead_over_slowest(const committed_step& step) {
    const auto& own = step.own_vote.raw().samples;
    if (own.empty()) return {};
    const auto bucket = own.begin()->second.begin()->first;
    auto slowest = bucket;
    for (const auto& [peers, times] : step.vote.raw().samples) {
      if (!times.empty()) slowest = std::max(slowest, times.rbegin()->first);
    }
    return time_of(slowest) - time_of(bucket);
  }

  /// Collective. Whether any rank has asked for a new placement.
  bool probe(generation_state& gen, const occasion& why) {
    const auto section = gen.section("probing links", job_->rules.hang_timeout + seconds{300});
    const auto begun = clock::now();
    link_probe measurement{gen, why.measures_rates};
    std::vector<std::vector<link_task>> tasks;
    if (gen.view.is_coordinator()) {
      link_survey survey{gen.members(), gen.mesh(), why.attempt, std::max(factor_, 1.0)};
      measurement.run(&survey);
      tasks = tasks_for(gen, survey, why);
      gen.announce({"stint.probe",
                    0,
                    {{"paths", std::int64_t{std::ssize(survey.paths())}},
                     {"bad_paths", std::int64_t{std::ssize(survey.doubtful())}},
                     {"seconds", elapsed_since(begun).count()}}});
    } else {
      measurement.run(nullptr);
    }
    bool has_asked = false;
    for (const auto& each : gen.ranks().scatter("the bad links", tasks))
      has_asked = carry_out(each) || has_asked;
    return gen.ranks().any("a bad link is to be avoided", has_asked);
  }

  /// On the coordinator. By rank.
  std::vector<std::vector<link_task>> tasks_for(const generation_state& gen,
                                                const link_survey& survey, const occasion& why) {
    std::vector<std::vector<link_task>> tasks(static_cast<std::size_t>(gen.view.size));
    const auto links = survey.bad_links(job_->self.host());
    // Doing without a host costs its share of the job.
    const bool is_worth_a_host = why.lost_share * survey.hosts() > 1;
    for (const auto& each : links) {
      const auto& suspect = survey.name_of(each.suspect);
      const auto& peer = survey.name_of(each.peer);
      link_task request{suspect, evidence_for(each, survey), response_to(each, is_worth_a_host)};
      if (each.shared_by == 0) {
        request.advice = remedy::ignore;
      } else {
        // A slow host may never have been faster, or be slow only on the network of the probe.
        tasks[std::size_t(survey.first_rank_of(each.suspect))].push_back(
            {peer, request.evidence, {}, each.is_dead() ? remedy::evict : remedy::ignore});
      }
      tasks[std::size_t(survey.first_rank_of(each.peer))].push_back(std::move(request));
    }
    if (links.empty()) warn_of_network(gen, survey);
    return tasks;
  }

  static link_task::response response_to(const bad_link& link, bool is_worth_a_host) {
    using enum link_task::response;
    if (link.is_dead() || (is_worth_a_host && link.shared_by > 0)) return leave_out;
    return is_worth_a_host ? avoid_or_leave_out : avoid;
  }

  static std::string evidence_for(const bad_link& link, const link_survey& survey) {
    const auto& suspect = survey.name_of(link.suspect);
    auto text = fmt::format("the path between {} and {} ", survey.name_of(link.peer), suspect);
    text += link.is_dead() ? "is dead"
                           : fmt::format("carries {} where others carry {}",
                                         rate_text(link.path.rate), rate_text(link.usual_rate));
    if (link.shared_by == 0) return text;
    return fmt::format("{}, and all {} paths of {} are bad", text, link.shared_by, suspect);
  }

  void warn_of_network(const generation_state& gen, const link_survey& survey) {
    const auto bad = survey.doubtful();
    if (bad.empty() || std::exchange(has_warned_, true)) return;
    const auto& path = survey.paths()[bad.front()];
    const auto cause = fmt::format(
        "{} of {} paths between hosts are bad, such as that between {} and {}, and no host is "
        "common to them; look at the switches, or describe them in a topology file",
        bad.size(), survey.paths().size(), survey.name_of(path.low), survey.name_of(path.high));
    gen.announce({"warning", 0, {{"cause", cause}}});
  }

  /// Whether it has asked for a new placement.
  bool carry_out(const link_task& task) const {
    using enum link_task::response;
    if (task.advice) {
      report_(
          {.check = "link", .evidence = task.evidence, .advice = *task.advice, .peer = task.peer});
    }
    if (task.wanted == none) return false;
    const bool must_leave = task.wanted == leave_out ||
                            (task.wanted == avoid_or_leave_out && moves_->avoids(task.peer));
    return moves_->avoid({task.peer, must_leave, unix_time() + retry_.count()}, task.evidence);
  }

  job_context* job_;
  double factor_;
  seconds retry_;
  std::function<void(finding)> report_;
  wait_watch waits_;
  move_component* moves_ = nullptr;
  bool can_compare_ = false;
  bool has_warned_ = false;
};

}  // namespace stint::detail
