#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <stint/core/detail/serial_executor.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/checks/state_watch.hpp>
#include <stint/elastic/detail/roles.hpp>
#include <stint/health/corruption.hpp>
#include <stint/health/detail/cross_check_history.hpp>
#include <stint/health/detail/interfaces.hpp>
#include <stint/health/detail/non_finite_blame.hpp>
#include <stint/health/detail/replay.hpp>
#include <stint/health/detail/soundness.hpp>
#include <stint/health/detail/spike_replay.hpp>
#include <stint/health/detail/state_checksums.hpp>
#include <stint/health/detail/suspects.hpp>
#include <stint/health/options.hpp>

namespace stint::detail {

/// Finds silent corruption. Digests of what ranks should have in common ride on the commit vote,
/// where each rank sees whether any differ, and whether it is the odd one out. So do the names
/// of tensors whose checksums have changed, and the news of a spike.
class corruption_component final : public builtin_component, public corruption_service {
 public:
  static constexpr auto name = "corruption";

  corruption_component(job_context& job, const health_options& setup)
      : job_{&job},
        compare_every_{setup.compare_every},
        spikes_{job, suspects_, setup.replay_spikes},
        checksums_{job, setup.checksum_budget} {
    job.compares_replicas = setup.compare_replicas;
    job.checksums_state = setup.checksum_budget > 0;
  }

  void before_restore(restore_attempt& restore) override {
    replay_.begin_generation(restore.markers);
    change_replay_.begin_generation(restore.markers);
    suspects_.begin_generation(restore.markers);
    checksums_.begin_generation();
    spikes_.begin_generation(restore.gen);
    if (spikes_.is_replaying()) restore.may_overlap = false;  // It needs the same shares.
    cross_checks_.begin_generation(restore.markers);
    sound_.before_restore(restore);
  }

  void after_restore(generation_context& gen, restored_from /*source*/) override {
    now_ = {};
    sound_.after_restore(gen.step());
    prepare_digests(*job_->device);
    // A flipped bit in a replica gives a spike that recurs, as bad data does.
    if (spikes_.is_replaying()) begin_digests(generation_state::of(gen));
  }

  void before_vote(generation_context& context, const step_report& numbers,
                   step_vote& mine) override {
    auto& gen = generation_state::of(context);
    add_digests_to(mine);
    spikes_.before_vote(gen, numbers, mine);
    for (const auto& tensor : checksums_.changed(gen.state()))
      state_watch::report_change(mine, tensor, 1);
    now_.changed = state_watch::possible_corruption(gen, mine);
    // This comes first, so that no fault in the vote can lose it. A snapshot or a checkpoint of
    // the present step may have copied the change.
    if (!now_.changed.empty())
      record(gen, [&] { job_->timeline.note_corruption_after({gen.number(), gen.step() - 1}); });
  }

  void after_vote(generation_state& gen, const step_vote& vote) override {
    if (const auto names = state_watch::possible_corruption(gen, vote); !names.empty()) {
      gen.program_events.log_missing(vote);
      judge_changes(gen, names);
      throw regroup{
          fmt::format("{} changed in memory after step {}", name_some(names), gen.step())};
    }
    // A verdict that a regrouping has had to settle names no tensor.
    if (!gen.link->end() && change_replay_.note_agreement(gen, gen.step()))
      report(gen, std::exchange(after_replay_, {}));

    const auto replicas_differ = [](const auto& each) {
      return each.first.starts_with(replicas) && each.second.size() > 1;
    };
    if (spike_replay::is_replay(vote) && std::ranges::any_of(vote.raw().counts, replicas_differ)) {
      spikes_.end_for_corruption(gen);
      judge(gen, vote);
    }
    const auto next = spikes_.after_vote(gen, vote);
    auto cause = report(gen, next.own);
    if (!next.repeats) return;
    if (next.makes_way) {
      cause = fmt::format("it makes way for a spare, which replays step {}", gen.step() + 1);
      exit_only_after(gen.number());
    }
    gen.program_events.log_missing(vote);
    end_generation(gen, cause);
    throw regroup{fmt::format("step {} has a spike, and is replayed", gen.step() + 1)};
  }

  void after_update(generation_context& context, const committed_step& step) override {
    auto& gen = generation_state::of(context);
    spikes_.after_update(step);
    judge(gen, step.vote);
    begin_checksums(gen, step.vote);
    // Powers of two find a mistake of the program's at once, and cost a long run nothing.
    if (save_policy::begins_save(step.vote) || state_watch::has_seen_change(step.vote) ||
        replay_.repeats(gen.step()) || (compare_every_ > 0 && gen.step() % compare_every_ == 0) ||
        std::has_single_bit(static_cast<std::uint64_t>(gen.step()))) {
      begin_digests(gen);
    }
  }

  void finish(generation_context& context) override {
    auto& gen = generation_state::of(context);
    // The last step is compared only if it is saved.
    if (job_->saves.checkpoints != nullptr && job_->saves.checkpoints->saves_at_finish())
      begin_digests(gen);
    gen.activity.wait_for("a digest", [&] { release_state(); });
    step_vote mine{gen.view.rank()};
    add_digests_to(mine);
    judge(gen, step_vote{0, gen.ranks().round("the last digests", mine.raw())});
  }

  void release_state() noexcept override {
    checksums_.release();
    await_digests();
  }

  void cross_check(generation_state& gen, const_view result) override {
    await_digests();
    const dims shape{static_cast<std::int64_t>(result.count())};
    const block whole{{"result", result.type(), shape, whole_box(shape)},
                      const_cast<std::byte*>(result.data())};
    const auto topic = fmt::format("{}{} {}", arithmetic, role_in(gen.mesh()), ++now_.cross_checks);
    now_.digests[topic] = digest_of({whole}, *job_->device);
    now_.cross_checked = gen.step();
    sound_.note_cross_check(gen.view.is_coordinator());
  }

  bool blame_non_finite(generation_state& gen, position share,
                        const std::function<bool(position)>& is_finite) override {
    const auto blame = non_finite_blame::find(gen.ranks(), share, is_finite);
    if (blame.is_any_alone) {
      disagreement found{gradient_finiteness,
                         "let `is_finite` depend on the share alone, and not on the rank",
                         {}};
      if (blame.is_this_rank_alone) {
        found.own =
            finding{"non_finite", "its gradient is not finite on data for which another rank's is",
                    remedy_for_arithmetic(gen.mesh())};
      }
      leave_for(gen, suspects_.weigh(gen, found));
      throw regroup{"a rank computes gradients that are not finite"};
    }
    const bool tries_again =
        !blame.has_any_failed && std::exchange(now_.retried, gen.step()) != gen.step();
    const auto* outcome = tries_again ? "it does not recur, so the step is computed again"
                                      : "the batch is to blame, so it is skipped";
    gen.announce({"warning",
                  0,
                  {{"cause", fmt::format("the gradient of step {} is not finite; {}",
                                         gen.step() + 1, outcome)}}});
    return tries_again;
  }

 private:
  using digest_map = std::map<std::string, std::uint64_t>;  ///< By their topics in the vote.

  static constexpr const char* replicas = "stint: replicas";
  static constexpr const char* arithmetic = "stint: arithmetic";
  static constexpr const char* small_values = "stint: small values";
  static constexpr const char* cross_check_result = "the result of `cross_check`";
  static constexpr const char* gradient_finiteness = "whether a share's gradient is finite";
  static constexpr std::int64_t last_early_step = 64;

  /// What holds for one generation.
  struct comparisons {
    digest_map digests;  ///< For the next vote.
    std::int64_t compared = -1;
    std::int64_t cross_checked = 0;
    int cross_checks = 0;  ///< In this step.
    std::int64_t retried = -1;
    bool has_seen_first_step = false;
    std::set<histograms> first_agreements;
    std::vector<std::string> changed;  ///< In this rank's memory, since the last update.
  };

  void add_digests_to(step_vote& mine) const {
    for (const auto& [topic, digest] : now_.digests) mine.count(topic, digest);
  }

  void await_digests() noexcept {
    if (pending_.valid()) now_.digests.merge(pending_.get());
  }

  void begin_checksums(const generation_state& gen, const step_vote& vote) {
    if (!job_->checksums_state) return;
    const bool has_snapshot = job_->saves.takes_snapshots() && save_policy::takes_snapshot(vote);
    checksums_.begin(gen, has_snapshot, change_replay_.repeats(gen.step()));
    if (gen.steps_made == 128 && checksums_.coverage() < 0.95)
      gen.announce({"stint.checksums", 0, {{"coverage", checksums_.coverage()}}});
  }

  /// In the background, until `release_state`.
  void begin_digests(const generation_state& gen) {
    if (!job_->compares_replicas) return;
    const auto& whole = gen.state();
    auto parts = replicated_parts(whole.blocks, gen.mesh());
    await_digests();
    now_.has_seen_first_step = now_.has_seen_first_step || gen.step() == 1;
    now_.digests[small_values] = std::hash<std::string>{}(
        pack(digests_of_small_values(whole, &state_contents::small_value::committed)));
    if (std::exchange(now_.compared, gen.step()) == gen.step() || parts.empty()) return;
    std::erase_if(now_.digests, [](const auto& each) { return each.first.starts_with(replicas); });
    const auto result = std::make_shared<std::promise<digest_map>>();
    pending_ = result->get_future();
    thread_.post([result, parts = std::move(parts), device = job_->device] {
      digest_map digests;
      try {
        for (const auto& [part, blocks] : parts)
          digests[replicas + part] = digest_of(blocks, *device);
      } catch (const std::exception&) {
        digests.clear();  // The training thread finds what is wrong with the device.
      }
      result->set_value(std::move(digests));
    });
  }

  /// If digests differ, the generation ends, and the next goes back to a checkpoint from before
  /// they last agreed.
  void judge(generation_state& gen, const step_vote& vote) {
    auto mine = std::exchange(now_.digests, {});
    mine.erase(small_values);
    now_.cross_checks = 0;
    if (vote.counts(small_values).size() > 1) {
      require_equal_small_values(gen.ranks(), gen.state(), &state_contents::small_value::committed);
    }
    std::optional<std::int64_t> last_good;
    const histogram* cross_check = nullptr;  // One that has failed.
    histograms of_replicas;
    for (const auto& [topic, values] : vote.raw().counts) {
      const bool is_replicas = topic.starts_with(replicas);
      if (is_replicas) of_replicas[topic] = values;
      if (values.size() == 1 || !(is_replicas || topic.starts_with(arithmetic))) continue;
      const auto step = is_replicas ? sound_.replicas : sound_.arithmetic;
      last_good = std::min(last_good.value_or(step), step);
      if (!is_replicas) cross_check = &values;
    }
    if (last_good) {
      const auto own = blame_among(gen, mine, vote, cross_check != nullptr ? arithmetic : replicas);
      if (own || gen.view.is_coordinator())
        record(gen, [&] { job_->timeline.note_corruption(gen.number(), *last_good); });
      cross_check != nullptr ? judge_cross_check(gen, own, *cross_check) : judge_replicas(gen, own);
      throw regroup{fmt::format(
          "ranks that should agree have different digests, and last agreed after step {}",
          *last_good)};
    }
    note_agreement(gen, mine, vote);
    if (of_replicas.empty()) return;
    if (is_programs_fault()) now_.first_agreements.insert(std::move(of_replicas));
    // The state is sound again, so this process can hand it over before it leaves.
    if (replay_.note_agreement(gen, now_.compared)) report(gen, std::exchange(after_replay_, {}));
  }

  void note_agreement(const generation_state& gen, const digest_map& mine, const step_vote& vote) {
    for (const auto& [topic, digest] : mine) {
      if (vote.counts(topic).empty()) continue;
      if (topic.starts_with(replicas)) {
        sound_.replicas = now_.compared;
      } else {
        sound_.arithmetic = now_.cross_checked;
        cross_checks_.note_agreement(gen);
      }
    }
    sound_.protect_last_sound();
  }

  /// Collective. Throws `config_error` if it is the program that has made replicas differ.
  void judge_replicas(generation_state& gen, const std::optional<finding>& own) {
    std::string cure =
        "change a replicated tensor only in the update and alike on all ranks, or give it a layout "
        "with split_over";
    if (is_programs_fault())
      require_equal_replicas(gen.ranks(), gen.state(), gen.mesh(), *job_->device, cure);
    auto names = replicas_that_differ(gen.ranks(), gen.state(), gen.mesh(), *job_->device);
    if (names.empty()) {
      names = {"a tensor that has been overwritten or put back since"};
      cure +=
          "; evaluate other values, such as an average of the weights, in a tensor of their own";
    }
    if (blames_known_suspect(gen, own.has_value(), names)) return;
    judge_tensors(gen, {name_some(names), cure, own}, names, replay_, now_.compared);
  }

  /// Collective. Wrong arithmetic spreads through the sum of the gradients, so that it makes whole
  /// groups of a divided model differ, and none stands out. If a member's hardware has computed
  /// wrongly before, that is the likelier cause than the program.
  bool blames_known_suspect(generation_state& gen, bool stands_out,
                            const std::vector<std::string>& names) const {
    const auto advice = remedy_for_arithmetic(gen.mesh());
    const bool is_suspect = suspects_.has_strike(gen, cross_check_result) ||
                            suspects_.has_strike(gen, gradient_finiteness);
    if (advice != remedy::restart || !gen.ranks().any("a known suspect", is_suspect)) return false;
    // The sum would have spread it to more than one rank.
    if (gen.ranks().sum("the ranks that stand out", stands_out ? 1 : 0) == 1) return false;
    disagreement found{name_some(names)};
    if (is_suspect) {
      found.own = finding{"replicas",
                          "it has computed wrongly before, and replicas differ in " + found.subject,
                          advice};
    }
    leave_for(gen, suspects_.weigh(gen, found));
    return true;
  }

  /// Collective. Throws `config_error` if it is the program that has changed these tensors.
  void judge_changes(generation_state& gen, const std::vector<std::string>& names) {
    const auto subject = name_some(names);
    disagreement found{
        .subject = subject,
        .cure = "move the change into the update, or else test the hosts with `stint check`",
        .has_rank_agreed = gen.view.size > 1,
        .symptom = "the values of " + subject + " changed outside `commit`"};
    if (!now_.changed.empty()) {
      found.own = finding{"checksum",
                          fmt::format("{} changed in its memory between steps {} and {}",
                                      name_some(now_.changed), gen.step(), gen.step() + 1),
                          remedy::evict};
    }
    judge_tensors(gen, found, names, change_replay_, gen.step());
  }

  /// Collective, for tensors that were wrong after that step. A suspect keeps its rank until the
  /// steps have been repeated, so that they take the same branches.
  void judge_tensors(generation_state& gen, const disagreement& found,
                     const std::vector<std::string>& names, const replay& repeated,
                     std::int64_t step) {
    if (repeated.has_recurred(names)) {
      suspects_.refuse(gen, found,
                       fmt::format("as they did before the run went back to repeat step {}", step));
    }
    const auto verdict = suspects_.weigh(gen, found);
    repeated.note_mismatch(gen, step, names.front());
    const bool is_proven = verdict && verdict->how_sure == certainty::proven;
    if (verdict && !is_proven) after_replay_ = verdict;
    leave_for(gen, is_proven ? verdict : std::nullopt);
  }

  /// Collective. Throws `config_error` if the result depends on the rank, or if it fails again and
  /// no majority says who is wrong.
  void judge_cross_check(generation_state& gen, const std::optional<finding>& own,
                         const histogram& results) {
    const disagreement found{cross_check_result,
                             "compute it alike on all ranks, from one micro-batch and with "
                             "deterministic kernels, or else test the hosts with `stint check`",
                             own, cross_checks_.has_agreed(gen.view.rank())};
    if (cross_checks_.note_failure(gen, now_.cross_checked) && !majority_of(results)) {
      suspects_.refuse(gen, found,
                       fmt::format("with no majority, as they did before the run went back to "
                                   "repeat step {}",
                                   now_.cross_checked + 1));
    }
    leave_for(gen, suspects_.weigh(gen, found));
  }

  /// Replicas that differ before they have ever changed alike do so by the program's design. That
  /// may show only after some steps, if the rate starts at 0 or the first steps are skipped.
  bool is_programs_fault() const {
    return now_.has_seen_first_step && now_.compared <= last_early_step &&
           now_.first_agreements.size() < 2;
  }

  /// A finding if this rank differs from a majority, in a topic of that kind.
  static std::optional<finding> blame_among(const generation_state& gen, const digest_map& mine,
                                            const step_vote& vote, const char* kind) {
    std::optional<finding> found;
    for (const auto& [topic, digest] : mine) {
      const auto& values = vote.counts(topic);
      const auto usual = majority_of(values);
      if (!topic.starts_with(kind) || !usual || usual == digest) continue;
      const auto evidence = fmt::format("its digest is {:016x}, where {} of {} ranks have {:016x}",
                                        digest, values.at(*usual), total_of(values), *usual);
      found = topic.starts_with(replicas)
                  ? finding{"replicas", evidence, remedy::evict}
                  : finding{"cross_check", evidence, remedy_for_arithmetic(gen.mesh())};
    }
    return found;
  }

  /// Puts this process's wrong result, if it has had one, to the policy. Gives why the process has
  /// to go, if it has to. Without a health component there is no policy to ask, and it always has.
  std::optional<std::string> report(generation_state& gen,
                                    const std::optional<wrong_result>& own) const {
    if (!own) return std::nullopt;
    if (own->how_sure == certainty::suspected) exit_only_after(gen.number());
    auto* health = job_->find<health_service>();
    if (health == nullptr) return own->sign.check + ": " + own->sign.evidence;
    const auto section = gen.section("an eviction", std::chrono::minutes{2});
    health->report_wrong_result(own->sign, own->how_sure);
    return health->verdict() != remedy::ignore ? std::optional{health->cause()} : std::nullopt;
  }

  /// Collective. If any process has to go, the generation ends in order, and the next is without
  /// it.
  void leave_for(generation_state& gen, const std::optional<wrong_result>& own) const {
    const auto cause = report(gen, own);
    if (gen.ranks().any("a process that has to go", cause.has_value())) end_generation(gen, cause);
  }

  /// Collective. A process that has a `cause` exits.
  void end_generation(generation_state& gen, const std::optional<std::string>& cause) const {
    gen.link->end_in_order(cause.has_value());
    if (cause) job_->fatal->leave(gen.number(), *cause);
  }

  /// Delays this process's exit until another generation has begun, if one can without it. A
  /// replacement that came sooner would get the same rank, which shows nothing.
  void exit_only_after(std::int64_t generation) const {
    job_->fatal->before_exit([store = job_->stores.rendezvous, generation,
                              limit = job_->rules.heartbeat_timeout / 2] {
      const generation_records records{store};
      const auto deadline = deadline_after(limit);
      while (records.try_to_read_seal(generation + 1).members.empty() && clock::now() < deadline)
        std::this_thread::sleep_for(seconds{0.05});
    });
  }

  /// Writes the `note` that makes the next restore go back.
  void record(const generation_state& gen, const std::function<void()>& note) const try {
    note();
  } catch (const storage_error& problem) {
    job_->fatal->leave(gen.number(),
                       std::string{"corruption cannot be recorded: "} + problem.what());
  }

  job_context* job_;
  std::int64_t compare_every_;
  soundness sound_{*job_};
  replay replay_{*job_, "mismatch-"};
  replay change_replay_{*job_, "changed-"};
  suspects suspects_{*job_};
  cross_check_history cross_checks_{*job_};
  spike_replay spikes_;
  state_checksums checksums_;
  std::optional<wrong_result> after_replay_;
  comparisons now_;
  std::future<digest_map> pending_;
  serial_executor thread_{"stint-digest", std::chrono::years{1}};
};

}  // namespace stint::detail

namespace stint::components {

component_list corruption(const health_options& setup) {
  return detail::builtin<detail::corruption_component>(detail::hook_order::corruption, setup);
}

}  // namespace stint::components
