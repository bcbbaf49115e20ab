#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <stint/core/state.hpp>
#include <stint/elastic/component.hpp>
#include <stint/elastic/detail/event_dispatcher.hpp>
#include <stint/elastic/detail/groups/wait_timer.hpp>
#include <stint/elastic/detail/job_context.hpp>
#include <stint/elastic/detail/membership/codec.hpp>
#include <stint/elastic/detail/membership/member_link.hpp>
#include <stint/elastic/detail/recovery/overlapped_healing.hpp>
#include <stint/elastic/detail/watchdog/thread_activity.hpp>
#include <stint/elastic/detail/watchdog/traffic_control.hpp>
#include <stint/metrics/detail/reserved_names.hpp>

// What the library's own components are given, and the further hooks that they have.
namespace stint::detail {

/// What a generation lends to the library's components, beyond what the user's get.
class generation_state final : public generation_context {
 public:
  generation_state(std::shared_ptr<job_context> lender, generation_view place,
                   std::unique_ptr<member_link> connection, process myself)
      : job{std::move(lender)},
        view{std::move(place)},
        link{std::move(connection)},
        self{std::move(myself)},
        mesh_{view.rank(), view.size, job->rules.axes, job->rules.overlays} {}

  ~generation_state() override { until_destroyed.clear(); }

  static generation_state& of(generation_context& gen) {
    return static_cast<generation_state&>(gen);
  }

  std::int64_t number() const override { return view.generation; }
  const stint::mesh& mesh() const override { return mesh_; }
  std::int64_t step() const override { return state().at.step; }
  control_group& ranks() const override { return *link; }

  void record(std::string name, std::map<std::string, event::value> fields) override {
    event news{std::move(name), number(), std::move(fields)};
    require_unreserved(news);
    program_events.record(std::move(news));
  }

  registration section(const std::string& name, seconds limit) override {
    return registration{
        [owner = job, entry = job->sections.begin(name, limit)] { owner->sections.end(entry); }};
  }

  /// For work that may wait for three writes, each of which has a deadline of its own.
  [[nodiscard]] registration saving_section(const std::string& name) {
    return section(name, 3 * job->rules.hang_timeout + seconds{10});
  }

  /// As `generation::batch_share`.
  position batch_share(const std::string& axis) {
    state();
    const auto share = steps_made == 0 ? healing.first_share(mesh_, axis) : mesh_.along(axis);
    job->batch.axis = axis;
    return share;
  }

  /// Whether any rank that stays can heal those that come.
  bool is_state_replicated() const { return can_heal && !is_anything_split; }

  /// Logs an event of the library's that all ranks know of.
  void announce(event news) const {
    news.generation = number();
    job->events->record_once(view, std::move(news));
  }

  /// Stops all traffic, and ends the generation for all unless it has ended. Any thread may call.
  void leave(const std::string& cause = "it left the generation") {
    link->mark_responsive();
    link->abandon(fault_kind::reported, cause);
    traffic.stop();
  }

  /// The same for a process that has to be replaced.
  void give_up(const std::string& cause) {
    job->fatal->give_up(number(), cause);
    leave();
  }

  /// Throws if this thread is in a plain update. `what` gives the name of its collective call.
  void require_outside_update(const std::invocable auto& what) const {
    if (in_plain_update.load() != std::this_thread::get_id()) return;
    throw config_error{"the update calls " + what() +
                       ", where a fault would leave the state half written; communicate before "
                       "`commit`, or pass the update as `stint::communicating`"};
  }

  state_contents& state() const {
    if (restored == nullptr) throw config_error{"call restore first in each generation"};
    return *restored;
  }

  /// In rank order on the coordinator, and empty on the others. The first call is collective.
  const std::vector<process>& members() {
    if (!members_) members_ = link->collect("the members", self);
    return *members_;
  }

  /// Collective. The members with those ranks.
  std::vector<process> look_up(const std::vector<int>& wanted) {
    const auto& all = members();
    return ask_coordinator(*link, "some members", wanted, [&](const auto& asked, std::size_t) {
      std::vector<process> found;
      found.reserve(asked.size());
      for (const int rank : asked) found.push_back(all.at(static_cast<std::size_t>(rank)));
      return found;
    });
  }

  /// Collective.
  std::vector<int> ranks_on_this_host() {
    std::map<std::string, std::vector<int>> by_host;
    for (int rank = 0; const auto& each : members()) by_host[each.host].push_back(rank++);
    std::vector<std::vector<int>> by_rank;
    for (const auto& each : members()) by_rank.push_back(by_host[each.host]);
    return link->scatter("the ranks on a host", by_rank);
  }

  std::shared_ptr<job_context> job;
  generation_view view;
  std::unique_ptr<member_link> link;
  process self;
  instant joined_at = clock::now();
  traffic_control traffic{*link, view.stop, job->rules.abort_timeout};
  thread_activity activity;
  user_events program_events{*job->events, *link};

  // From the restore on.
  state_contents* restored = nullptr;
  overlapped_healing healing;
  bool is_anything_split = false;  ///< Whether any rank holds what not all do.
  bool can_heal = false;           ///< Whether ranks can copy their state to a newcomer.
  std::int64_t steps_made = 0;     ///< In this generation.
  std::int64_t last_step = -1;     ///< Of the run, if the loop has said so.

  // Of the step under way.
  instant step_begun = joined_at;  ///< At the last verdict, so that no wait for it counts as work.
  seconds blocked{};               ///< By snapshots and checkpoints.
  std::optional<stream_times> on_stream;
  std::atomic<std::thread::id>
      in_plain_update{};  ///< The thread that is, which must not communicate.

  /// What components have made for this generation alone.
  std::vector<std::shared_ptr<void>> until_destroyed;

 private:
  stint::mesh mesh_;
  std::optional<std::vector<process>> members_;
};

class restore_attempt;

/// One call of `job::join`, while the process has no rank.
struct join_attempt {
  std::int64_t last_generation = 0;  ///< 0 before the first.
  /// Call while waiting. It gives whether the job has been completed meanwhile, and throws if this
  /// process has to leave.
  std::function<bool()> is_job_complete{};
  std::vector<registration> until_joined{};
  instant begun = clock::now();
};

/// A component of the library's, which may also act between generations and take part in a restore.
/// Its `after_restore` must not read the state while `generation_state::healing` is awaited.
class builtin_component : public component {
 public:
  /// Before this process asks for a rank. It may wait, and gives false if the job is complete.
  virtual bool before_join(join_attempt& /*join*/) { return true; }

  /// Ten times a second while it waits. It throws if the process has to leave.
  virtual void while_joining(const join_attempt& /*join*/) {}

  /// It has a rank, but no communicator yet.
  virtual void after_join(generation_state& /*gen*/) {}

  /// Collective. This is where a component offers a tier of recovery.
  virtual void before_restore(restore_attempt& /*restore*/) {}

  /// Collective. The ranks have voted for the step. A `regroup` on all still keeps it from
  /// counting.
  virtual void after_vote(generation_state& /*gen*/, const step_vote& /*vote*/) {}
};

inline bool is_builtin(const component& part) {
  return dynamic_cast<const builtin_component*>(&part) != nullptr;
}

/// A list of one component, which is made from its job and `arguments`.
template <std::derived_from<builtin_component> Component>
component_list builtin(hook_order order, const auto&... arguments) {
  return component_list{{Component::name, order, [=](job_context& job) {
                           return std::make_shared<Component>(job, arguments...);
                         }}};
}

}  // namespace stint::detail
