#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/voting/assembly.hpp>
#include <stint/elastic/detail/membership/voting/step_vote.hpp>
#include <stint/elastic/restored.hpp>
#include <stint/job/detail/services.hpp>

namespace stint::detail {

/// What each member knows of earlier orders. Only the coordinator's has `past` and `book`.
struct standing_orders {
  bool is_stopping = false;
  bool is_preempted = false;
  soundness sound{};
  int generations_without_step = 0;
  std::int64_t skipped_in_a_row = 0;
  std::optional<history> past{};
  std::vector<std::string> book{};
};

template <class Io>
void fields(Io io, standing_orders& known) {
  io("is_stopping", known.is_stopping);
  io("is_preempted", known.is_preempted);
  io("replicas", known.sound.replicas);
  io("arithmetic", known.sound.arithmetic);
  io("is_cross_checked", known.sound.is_cross_checked);
  io("generations_without_step", known.generations_without_step);
  io("skipped_in_a_row", known.skipped_in_a_row);
  io("past", known.past);
  io("book", known.book);
}

/// Carries out orders in one generation. Its calls are collective.
///
/// An order rides on the commit vote of the member that it was handed to. That member, its
/// *bearer*, does what needs a store, and tells the rest.
class command_executor {
  using stage = order_status::stage;

 public:
  command_executor(services& job, const generation_view& place)
      : job_{&job}, members_{job.control, place} {}

  /// Comes before a restore.
  void catch_up(state_contents& whole) {
    job_->desk.reopen();
    whole_ = &whole;
    standing_orders mine{job_->is_stopping, job_->is_preempted, job_->sound,
                         job_->restarts.generations_without_step(), job_->skipped_in_a_row};
    job_->generations_without_step = 0;
    if (members_.place().is_coordinator()) look_up(mine);
    const auto quarantine = command_log::quarantine_of(job_->setup.node);
    bool is_quarantined = false;
    for (const auto& text : members_.agree(pack(mine)).distinct()) {
      const auto theirs = unpack<standing_orders>(text);
      job_->is_stopping = job_->is_stopping || theirs.is_stopping;
      job_->is_preempted = job_->is_preempted || theirs.is_preempted;
      job_->sound = {std::max(job_->sound.replicas, theirs.sound.replicas),
                     std::max(job_->sound.arithmetic, theirs.sound.arithmetic),
                     job_->sound.is_cross_checked || theirs.sound.is_cross_checked};
      job_->generations_without_step =
          std::max(job_->generations_without_step, theirs.generations_without_step);
      job_->skipped_in_a_row = std::max(job_->skipped_in_a_row, theirs.skipped_in_a_row);
      if (theirs.past) job_->past = theirs.past;
      is_quarantined = is_quarantined || std::ranges::count(theirs.book, quarantine) > 0;
    }
    if (is_quarantined) leave();
    if (whole.confirmed_in > 0 && job_->past->abandons(whole.at)) whole.invalidate();
    *whole.skipped_samples = job_->past->skipped_in(generation());
  }

  /// After a restore: how often the run has had to repeat steps since a checkpoint. Only a
  /// coordinator that tunes the interval asks.
  int count_losses(restored_from source, std::int64_t step) const try {
    if (!job_->setup.tune_checkpoints || !members_.place().is_coordinator()) return 0;
    const bool is_stored =
        source == restored_from::checkpoint || source == restored_from::initial_values;
    if (is_stored && last_logged_step(job_->run).value_or(version{}).step > step) {
      job_->book.note_loss(generation());
    }
    return job_->book.losses();
  } catch (const storage_error&) {
    return 0;
  }

  /// For this rank's vote.
  std::string proposal() const {
    const auto wish = job_->desk.propose();
    return wish ? pack(*wish) : std::string{};
  }

  /// Straight after a vote. Adds a save to it if one is ordered and can begin.
  std::optional<order> accept(step_vote& agreed, std::int64_t step) {
    if (saving_ && !agreed.writer_is_busy) report_save(agreed.write_has_failed);
    if (agreed.order.empty()) return std::nullopt;
    auto wish = unpack<order>(agreed.order);
    is_bearer_ = agreed.bearer == members_.place().rank();
    if (wish.kind != order_kind::save) return wish;
    if (agreed.writer_is_busy) {
      job_->desk.report(wish.id, {stage::waiting});
      return std::nullopt;
    }
    agreed.save = true;
    saving_ = {wish.id, step};
    settle("save", wish, {stage::under_way, step});
    return std::nullopt;
  }

  /// After the step's update. `has_snapshot` is false if the state could not be handed over now.
  void obey(const order& wish, std::int64_t step, bool has_snapshot) {
    if (wish.kind == order_kind::stop) {
      job_->is_stopping = true;
      remember_stop();
      settle("stop", wish, {stage::done, step});
    } else if (wish.kind == order_kind::evict && has_snapshot) {
      evict(wish, step);
    } else if (wish.kind == order_kind::roll_back && roll_back(wish).empty()) {
      job_->restarts.rewind();
    }
  }

  /// At the finish, once all writes have ended.
  void conclude() {
    if (job_->is_preempted && members_.place().is_coordinator()) {
      asking_store([&] { job_->book.note_preemption(generation()); });
    }
    if (!saving_ || !job_->desk.knows(saving_->first)) return;
    const auto saved = asking_store([&] { return list_checkpoints(job_->checkpoint_store); });
    const version ordered{generation(), saving_->second};
    const bool is_there = std::ranges::count(saved, ordered, &checkpoint_info::at) > 0;
    const auto id = saving_->first;
    report_save(!is_there);
    job_->desk.await_hearing(id);
  }

  /// Gives the refusal, if it changed nothing. Otherwise the generation has ended.
  std::string roll_back_from_code(std::int64_t step, flat_range skip) {
    if (members_.agree(fmt::format("{} {} {}", step, skip.begin, skip.end)).answers.size() > 1) {
      return "the ranks have asked for different rollbacks";
    }
    is_bearer_ = members_.place().is_coordinator();
    return roll_back({.by = "the program", .step = step, .skip = skip});
  }

  std::vector<std::int64_t> checkpoint_steps() {
    std::string mine;
    if (members_.place().is_coordinator()) {
      std::vector<std::int64_t> steps;
      for (const auto at : lineage_of(asking_store(
               [&] { return live_checkpoints(job_->checkpoint_store, *job_->past); }))) {
        steps.push_back(at.step);
      }
      mine = pack(steps);
    }
    return unpack<std::vector<std::int64_t>>(members_.agree(mine).distinct().back());
  }

 private:
  std::int64_t generation() const { return members_.place().generation; }
  const std::string& host() const { return job_->setup.host; }

  const std::string& launch() const { return job_->setup.launch_id; }

  template <class Question>
  static auto asking_store(Question ask) -> decltype(ask()) try {
    return ask();
  } catch (const storage_error& problem) {
    throw regroup{problem.what()};
  }

  void look_up(standing_orders& into) const {
    into.book = asking_store([&] { return job_->book.entries(); });
    into.is_stopping =
        into.is_stopping || std::ranges::count(into.book, command_log::stop_of(launch())) > 0;
    into.sound.is_cross_checked = std::ranges::count(into.book, command_log::cross_checks) > 0;
    into.past = job_->past;
    if (!into.past || std::ranges::count(into.book, command_log::rollback_after(*into.past)) > 0) {
      into.past = asking_store([&] { return history::of(job_->checkpoint_store); });
    }
    if (const auto damage = command_log::damage_in(into.book, *into.past)) {
      asking_store([&] { undo(*damage, *into.past); });
    }
  }

  void undo(command_log::damage found, history& past) const {
    const auto& store = job_->checkpoint_store;
    const auto saved = lineage_of(live_checkpoints(store, past));
    version target;
    for (const auto at : saved) {
      if (at.step <= found.last_good_step) target = at;
    }
    const bool may_be_gone = std::ssize(saved) >= job_->setup.keep_checkpoints &&
                             found.last_good_step >= job_->saves.first();
    if (target == version{} && may_be_gone) {
      throw no_progress{fmt::format(
          "the state was corrupted after step {}, and no checkpoint that old has been kept; "
          "`stint rollback` goes on from a later one",
          found.last_good_step)};
    }
    const auto skipped = past.skipped_in(std::max<std::int64_t>(target.generation, 1));
    job_->book.record_rollback(store, past, {generation() - 1, target, skipped});
    job_->events->record(
        command_event("rollback", {.by = "the check for corruption"}, generation(), target.step));
  }

  /// Each host's launcher has an id of its own, and any of them may bring the next coordinator.
  void remember_stop() const try {
    if (!launch().empty() && (is_bearer_ || job_->setup.local_rank == 0)) job_->book.stop(launch());
  } catch (const storage_error&) {  // NOLINT(bugprone-empty-catch): the members know it anyway.
  }

  /// For a sender that asks only after this process has gone. The program's own orders have none.
  void leave_receipt(const order& wish, std::int64_t step) const try {
    if (wish.id != 0) job_->book.note_done(wish.id, step);
  } catch (const storage_error&) {  // NOLINT(bugprone-empty-catch): the order is done anyway.
  }

  void settle(const char* name, const order& wish, order_status status) const {
    if (!is_bearer_) return;
    auto news = command_event(name, wish, generation(), status.step);
    if (!status.cause.empty()) news.fields["refused"] = status.cause;
    job_->events->record(news);
    job_->events->flush();
    job_->desk.report(wish.id, std::move(status));
  }

  void report_save(bool has_failed) {
    const auto [id, step] = *std::exchange(saving_, std::nullopt);
    job_->desk.report(
        id, {has_failed ? stage::failed : stage::done, step, "the event log has the cause"});
  }

  /// The bearer makes `change`, and if that works the generation ends in order. Gives the refusal.
  std::string end_after(const char* name, const order& wish, std::int64_t step,
                        const std::function<void()>& change) {
    std::string refusal;
    if (is_bearer_) {
      try {
        change();
      } catch (const error& problem) {
        refusal = problem.what();
      }
    }
    settle(name, wish, {refusal.empty() ? stage::done : stage::refused, step, refusal});
    if (is_bearer_ && refusal.empty()) leave_receipt(wish, step);
    job_->desk.await_hearing(wish.id);
    refusal = members_.agree(refusal).distinct().back();
    if (refusal.empty()) members_.end_generation();
    return refusal;
  }

  void evict(const order& wish, std::int64_t step) {
    job_->snapshots.await_secured();
    const bool leaves = wish.host == host();
    auto nodes = members_.agree(leaves ? job_->setup.node : "").distinct();
    const auto refusal = end_after("evict", wish, step, [&] {
      if (!nodes.front().empty())
        throw config_error{"all ranks are on " + wish.host + "; stop the job instead"};
      job_->book.quarantine(nodes.size() > 1 ? nodes.back() : wish.host);
    });
    if (refusal.empty() && leaves) leave();
  }

  /// No save may be under way, or its retention could delete the checkpoint.
  std::string roll_back(const order& wish) {
    std::string stuck;
    try {
      job_->checkpoints.drain();
    } catch (const storage_error& problem) {
      stuck = problem.what();
    }
    stuck = members_.agree(stuck).distinct().back();
    const auto& store = job_->checkpoint_store;
    const auto plan = [&](const history& past) {
      const bool is_operators = wish.kind == order_kind::roll_back;
      return plan_rollback(store, past, generation(), wish.step, wish.skip, is_operators);
    };
    if (stuck.empty()) stuck = damage_in([&] { return plan(history::of(store)).to; });
    return end_after("rollback", wish, wish.step, [&] {
      if (!stuck.empty()) throw storage_error{stuck};
      auto past = history::of(store);
      auto point = plan(past);
      require_loadable(stored_checkpoint{store, checkpoint_key(point.to)});
      job_->book.record_rollback(store, past, std::move(point));
    });
  }

  /// Reads every byte of the checkpoint that the bearer names, each rank some of its files. A
  /// rollback to a damaged one would give up all that are sound.
  std::string damage_in(const std::function<version()>& choose) const {
    const auto problem_of = [](const std::function<void()>& action) -> std::string {
      try {
        action();
        return {};
      } catch (const error& problem) {
        return problem.what();
      }
    };
    std::string key;
    auto problem = is_bearer_ ? problem_of([&] { key = checkpoint_key(choose()); }) : "";
    key = members_.agree(key).distinct().back();
    if (!key.empty()) {
      problem = problem_of([&] {
        stored_checkpoint stored{job_->checkpoint_store, key};
        const auto& files = stored.contents().files;
        const auto [begin, end] =
            position{members_.place().rank(), members_.place().size}.share_of(std::ssize(files));
        for (auto i = begin; i < end; ++i) stored.verify(files[static_cast<std::size_t>(i)]);
      });
    }
    return members_.agree(problem).distinct().back();
  }

  /// As far as this rank can tell without reading a shard.
  void require_loadable(const stored_checkpoint& stored) const {
    auto allowed = job_->setup.allow;
    require_own(stored.contents(), stored.path(), job_->setup.fingerprint, allowed);
    require_same_data(stored.contents(), "checkpoint " + stored.path(), *whole_, allowed);
    // Other ranks may have tensors that this one lacks.
    allowed.dropped_tensors = {"*"};
    [[maybe_unused]] const upgrade must_fit{stored, whole_->blocks, &whole_->names, allowed};
  }

  [[noreturn]] void leave() const { job_->fate->leave(generation(), "its host has been evicted"); }

  services* job_;
  assembly members_;
  const state_contents* whole_ = nullptr;
  bool is_bearer_ = false;
  std::optional<std::pair<std::uint64_t, std::int64_t>> saving_;  ///< An order's id, and its step.
};

}  // namespace stint::detail
