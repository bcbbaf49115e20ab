#pragma once

#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/recovery/restore_attempt.hpp>
#include <stint/testing/in_memory_group.hpp>

#include "support.hpp"

namespace test {

/// A generation's link without the protocol: agreements go to a group in memory, and the end is
/// only remembered.
class memory_link final : public stint::detail::member_link {
 public:
  memory_link(const stint::detail::local_view& view, stint::control_group& group)
      : member_link{view}, group_{&group} {}

  void abandon(stint::detail::fault_kind kind, const std::string& cause) override {
    const std::scoped_lock lock{mutex_};
    if (!end_) end_ = {kind, 0, cause};
  }

  std::optional<stint::detail::fault> end() override {
    const std::scoped_lock lock{mutex_};
    return end_;
  }

  void mark_responsive() override {}
  bool is_any_rank_in_section() override { return false; }

 private:
  stint::detail::vote_set exchange(stint::detail::vote_set mine,
                                   stint::detail::round_kind kind) override {
    const auto tag = mine.tags.begin()->first;
    auto votes = group_->round(tag, std::move(mine), kind);
    if (votes.ends_generation) abandon(stint::detail::fault_kind::none, "");
    return votes;
  }

  stint::control_group* group_;
  std::mutex mutex_;
  std::optional<stint::detail::fault> end_;
};

/// One rank with some components and no job. It calls their hooks in a job's order, over real
/// stores and RPC channels. Its state is four weights, to which each step adds one.
class component_host {
 public:
  component_host(const scratch_dir& dir, stint::control_group& ranks,
                 const stint::component_list& parts, const stint::options& setup = {})
      : ranks_{&ranks}, job{make_context(dir, setup)} {
    state.add("weights", weights);
    for (const auto& each : parts.factories()) job->components.push_back(each.make(*job));
  }

  component_host(const component_host&) = delete;
  component_host& operator=(const component_host&) = delete;

  /// A rank serves its peers until all are done.
  ~component_host() {
    release_state();
    message_of<stint::regroup>([&] { ranks_->barrier("the test's end"); });
  }

  /// `since` is the first generation of this process's unbroken membership.
  void join(std::int64_t generation, std::int64_t since = 1) {
    stint::detail::generation_view view;
    view.generation = generation;
    view.size = ranks_->size();
    view.self.rank = ranks_->rank();
    view.self.since = since;
    // A binary tree, so that a few ranks already have inner nodes.
    const auto endpoints = ranks_->gather("the RPC endpoints", job->rpc.self());
    for (int rank = 1; rank < view.size; ++rank) {
      const int parent = (rank - 1) / 2;
      if (rank == view.rank()) view.parent_rpc = endpoints[std::size_t(parent)];
      if (parent == view.rank()) view.children[endpoints[std::size_t(rank)].id] = {rank};
    }
    stint::detail::process self{job->rpc.self(), job->rpc.self().port, job->self.host()};
    self.memory = job->snapshot_memory_id;
    release_state();
    gen.reset();
    gen = std::make_unique<stint::detail::generation_state>(
        job, view, std::make_unique<memory_link>(view, *ranks_), self);
    for (auto* each : builtins()) each->after_join(*gen);
  }

  stint::restored_from restore(std::int64_t generation, std::int64_t since = 1) {
    join(generation, since);
    job->saves.await_snapshot();
    ranks_->barrier("a restore");
    stint::detail::restore_attempt attempt{
        *gen, stint::detail::state_access::of(state), [&] { weights = {}; }, {}};
    attempt.markers = ranks_->broadcast("the markers", job->markers.all());
    job->timeline.reload();
    for (auto* each : builtins()) each->before_restore(attempt);
    const auto source = attempt.run();
    gen->restored = &attempt.state;
    for (const auto& each : job->components) each->after_restore(*gen, source);
    return source;
  }

  /// Gives the step's event.
  stint::event step(const stint::step_report& report = {}, const char* flag = nullptr) {
    release_state();
    stint::step_vote mine{ranks_->rank()};
    if (flag != nullptr) mine.raise(flag);
    mine.raise(stint::step_vote::skip, report.skip);
    for (const auto& each : job->components) each->before_vote(*gen, report, mine);
    const stint::step_vote all{0, gen->ranks().round("a step", mine.raw())};
    for (auto* each : builtins()) each->after_vote(*gen, all);
    for (auto& each : weights) each += increment;
    gen->state().initial = false;
    gen->state().confirm({gen->number(), gen->step() + 1}, gen->number());
    ++gen->steps_made;
    stint::event news{"step"};
    for (const auto& each : job->components) each->annotate(news, all);
    for (const auto& each : job->components)
      each->after_update(*gen, {report, mine, all, stint::seconds{0.01}});
    return news;
  }

  void steps(int count) {
    for (int i = 0; i < count; ++i) step();
  }

  void finish() {
    for (const auto& each : job->components) each->finish(*gen);
  }

  void release_state() const {
    for (const auto& each : job->components) each->release_state();
  }

  std::vector<stint::detail::builtin_component*> builtins() const {
    std::vector<stint::detail::builtin_component*> all;
    for (const auto& each : job->components) {
      if (auto* own = dynamic_cast<stint::detail::builtin_component*>(each.get()))
        all.push_back(own);
    }
    return all;
  }

 private:
  stint::control_group* ranks_;

 public:
  event_collector events;
  std::array<float, 4> weights{};
  float increment = 1;
  stint::state state;
  std::shared_ptr<stint::detail::job_context> job;
  std::unique_ptr<stint::detail::generation_state> gen;

 private:
  /// Each rank has a host of its own.
  std::shared_ptr<stint::detail::job_context> make_context(const scratch_dir& dir,
                                                           stint::options setup) {
    using namespace stint::detail;
    setup.ranks = ranks_->size();
    const std::string secret = "the secret of one test";
    const auto host = "host" + std::to_string(ranks_->rank());
    const auto log = std::make_shared<event_dispatcher>(dir.store(), false, events.sink());
    // NOLINTNEXTLINE(modernize-make-shared): it cannot initialise an aggregate with braces.
    return std::shared_ptr<job_context>{
        new job_context{setup,
                        {},
                        {.node = host, .machine = {.name = host}},
                        {dir.store(), dir.store(), dir.store()},
                        secret,
                        std::make_shared<device_copier<stint::cpu>>(stint::cpu{}),
                        log,
                        std::make_shared<fatal_handler>(log, host, [](const std::string&) {}),
                        {random_bits() | 1U, "127.0.0.1", secret, [](const auto&, const auto&) {}},
                        sections{[](instant) {}}}};
  }
};

/// Runs `body` on that many ranks, each with these components and all in one run directory.
inline void on_hosts_with(int size, const stint::component_list& parts,
                          const std::function<void(component_host&, int rank)>& body) {
  const scratch_dir dir;
  stint::testing::in_memory_group::run(size, [&](stint::control_group& ranks) {
    component_host host{dir, ranks, parts};
    body(host, ranks.rank());
  });
}

inline stint::component_list both(stint::component_list first,
                                  const stint::component_list& second) {
  return first += second;
}

inline stint::component_list saving_every(std::int64_t steps) {
  return stint::components::checkpointing({.checkpoint_every = steps, .keep_checkpoints = 100});
}

inline std::vector<std::int64_t> saved_steps(const component_host& host) {
  host.job->saves.checkpoints->await_writes();
  host.gen->ranks().barrier("all have written");
  std::vector<std::int64_t> steps;
  for (const auto& each : stint::list_checkpoints(host.job->stores.checkpoints))
    steps.push_back(each.at.step);
  return steps;
}

}  // namespace test
