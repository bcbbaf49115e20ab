#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include <stint/core/detail/json.hpp>
#include <stint/elastic/detail/agreements.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/membership/rank_request.hpp>

namespace stint::detail {

/// Keeps this process's `rank_request`, and brings about the regrouping that grants it, with no
/// step lost. Every job has it, and only the training thread may call.
///
/// The request belongs to the hardware, a node and a local rank. It is kept in the run's markers,
/// where the process's replacement finds it.
class move_component final : public builtin_component {
 public:
  static constexpr auto name = "moves";

  /// Gives the membership protocol the request for its next joins.
  using publisher = std::function<void(const rank_request&)>;

  move_component(job_context& job, publisher publish) : job_{&job}, publish_{std::move(publish)} {}

  /// The job regroups after the next step, and this process then gets another rank.
  void leave_rank(int rank, std::string cause) {
    request_.other_than = rank;
    rank_cause_ = std::move(cause);
    publish_(request_);
  }

  /// Whether a process can get another rank without being replaced.
  bool moves_survivors() const {
    return job_->rules.min_ranks < job_->rules.ranks || job_->rules.restart_processes;
  }

  /// For a process that is about to exit: its replacement gets another rank.
  void leave_rank_after_restart(int rank, bool was_wrong = false) {
    request_.other_than = rank;
    request_.was_wrong = was_wrong;
    store();
  }

  bool avoids(const std::string& host) const {
    return std::ranges::count(request_.avoided, host, &avoided_host::host) > 0;
  }

  /// The job regroups after the next step. False if this asks for nothing new.
  bool avoid(const avoided_host& other, std::string cause) {
    auto& all = request_.avoided;
    const auto known = std::ranges::find(all, other.host, &avoided_host::host);
    if (known != all.end() && (known->must_leave || !other.must_leave)) return false;
    (known != all.end() ? *known : all.emplace_back()) = other;
    link_cause_ = std::move(cause);
    publish_(request_);
    return true;
  }

  /// Collective. Ends the generation for what the ranks have asked. Their state must be safe.
  void regroup_now(generation_state& gen) {
    if (is_pending()) {
      store();
      job_->events->record({"stint.move",
                            gen.number(),
                            {{"host", job_->self.host()},
                             {"rank", std::int64_t{gen.view.rank()}},
                             {"cause", link_cause_.empty() ? rank_cause_ : link_cause_}}});
      rank_cause_.clear();
      link_cause_.clear();
    }
    if (job_->rules.restart_processes) job_->events->flush();
    gen.link->end_in_order();
  }

  bool before_join(join_attempt& join) override {
    if (join.last_generation == 0) load();
    return true;
  }

  /// A request for another rank holds for one assignment. But processes that restart together are
  /// placed afresh each time, which would undo the move.
  void after_join(generation_state& gen) override {
    if (request_.other_than != gen.view.rank()) rank_cause_.clear();
    if (!request_.other_than || !rank_cause_.empty() || job_->rules.restart_processes) return;
    request_.other_than.reset();
    request_.was_wrong = false;
    store();
  }

  void before_vote(generation_context& gen, const step_report& /*report*/,
                   step_vote& mine) override {
    retry_links(gen.mesh().size() < job_->rules.ranks);
    if (!is_pending() || job_->is_stopping()) return;
    mine.raise(is_wanted);
    mine.raise(save_policy::may_depart);
  }

  void after_update(generation_context& context, const committed_step& step) override {
    auto& gen = generation_state::of(context);
    if (!step.vote.is_raised(is_wanted) || job_->is_stopping() || gen.link->end()) return;
    const auto section = gen.saving_section("a move");
    // Each move can take the pieces of one host, as a departure does.
    auto hosts = gen.ranks().distinct("who moves", is_pending() ? job_->self.host() : "");
    std::erase(hosts, "");
    if (job_->saves.prepare_for({hosts.size(), true, gen.is_state_replicated()}, gen, step.vote))
      return regroup_now(gen);
    request_ = {};  // It would cost the state.
    rank_cause_.clear();
    link_cause_.clear();
    store();
  }

 private:
  static constexpr const char* is_wanted = "stint: a rank has to move";

  bool is_pending() const { return !rank_cause_.empty() || !link_cause_.empty(); }

  std::string marker() const {
    return key_below("requests", run_markers::escaped(job_->self.node + "@" +
                                                      std::to_string(job_->self.local_rank)));
  }

  /// Withdraws what has expired. A job that `is_short` of ranks regroups to take the host back.
  void retry_links(bool is_short) {
    const auto expired = std::erase_if(request_.avoided, [&](const avoided_host& each) {
      if (each.until > unix_time()) return false;
      if (is_short && each.must_leave) link_cause_ = "the link to " + each.host + " is tried again";
      return true;
    });
    if (expired > 0) publish_(request_);
  }

  /// If the store fails, only a replacement goes without the request.
  void store() const {
    publish_(request_);
    ignoring_store_failure([&] {
      job_->markers.remove(marker());
      if (!request_.empty()) job_->markers.add(marker(), write_json(request_));
    });
  }

  void load() try {
    const auto text = job_->markers.read(marker());
    if (!text) return;
    request_ = read_json<rank_request>(*text);
    retry_links(false);
    publish_(request_);
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): the job finds the reason for it again.
  } catch (const json::exception&) {  // NOLINT(bugprone-empty-catch): likewise.
  }

  job_context* job_;
  publisher publish_;
  rank_request request_;
  // Why the job has yet to regroup for each part of the request. Empty if it need not.
  std::string rank_cause_;
  std::string link_cause_;
};

}  // namespace stint::detail
