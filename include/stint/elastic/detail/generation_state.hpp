#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/state.hpp>
#include <stint/elastic/detail/events/user_events.hpp>
#include <stint/elastic/detail/job_context.hpp>
#include <stint/elastic/detail/membership/codec.hpp>
#include <stint/elastic/detail/membership/member_link.hpp>
#include <stint/elastic/detail/watchdog/thread_activity.hpp>
#include <stint/elastic/detail/watchdog/traffic_control.hpp>
#include <stint/metrics/detail/reserved_names.hpp>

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

  state_contents& state() const {
    if (restored == nullptr) throw config_error{"call restore first in each generation"};
    return *restored;
  }

  /// In rank order. The first call is collective.
  const std::vector<process>& members() {
    if (members_.empty()) members_ = link->gather("the members", self);
    return members_;
  }

  const process& member(int rank) { return members().at(static_cast<std::size_t>(rank)); }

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
  bool is_anything_split = false;  ///< Whether any rank holds what not all do.
  bool can_heal = false;           ///< Whether ranks can copy their state to a newcomer.
  std::int64_t steps_made = 0;     ///< In this generation.
  std::int64_t last_step = -1;     ///< Of the run, if the loop has said so.

  // Of the step under way.
  instant step_begun = joined_at;  ///< At the last verdict, so that no wait for it counts as work.
  seconds blocked{};               ///< By snapshots and checkpoints.
  std::optional<seconds> in_collectives;

  /// What components have made for this generation alone.
  std::vector<std::shared_ptr<void>> until_destroyed;

 private:
  stint::mesh mesh_;
  std::vector<process> members_;
};

}  // namespace stint::detail
