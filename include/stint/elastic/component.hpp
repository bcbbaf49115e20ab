#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/event.hpp>
#include <stint/core/registration.hpp>
#include <stint/elastic/control_group.hpp>
#include <stint/elastic/restored.hpp>
#include <stint/elastic/step_report.hpp>
#include <stint/elastic/step_vote.hpp>

namespace stint {

/// The current generation, as a component sees it.
class generation_context {
 public:
  generation_context() = default;
  generation_context(const generation_context&) = delete;
  generation_context& operator=(const generation_context&) = delete;
  virtual ~generation_context() = default;

  virtual std::int64_t number() const = 0;
  virtual const stint::mesh& mesh() const = 0;
  /// The steps committed so far.
  virtual std::int64_t step() const = 0;
  virtual control_group& ranks() const = 0;
  /// As `generation::record`.
  virtual void record(std::string name, std::map<std::string, event::value> fields) = 0;
  /// As `generation::section`, but without a line in the ledger.
  [[nodiscard]] virtual registration section(const std::string& name, seconds limit) = 0;
};

/// A step that all ranks have voted for.
struct committed_step {
  const step_report& report;  ///< This rank's.
  const step_vote& own_vote;
  const step_vote& vote;  ///< Of all ranks.
  seconds duration{};     ///< Since the last commit, without declared sections.
};

/// A part of a job that acts at fixed points of the training loop. The library's features are
/// components, and a program can add its own: derive from this, override the hooks that it needs,
/// and give the class a `static constexpr auto name`.
///
/// Each hook runs on the training thread of every rank, so it may agree with the others through
/// `gen.ranks()`. An exception ends the generation, except that a `regroup` in `after_update` ends
/// only that hook. A fault can keep a hook from being called, so a component must be able to start
/// from any `after_restore`, and keeps in the `state` what must not be lost.
class component {
 public:
  component() = default;
  component(const component&) = default;
  component& operator=(const component&) = default;
  virtual ~component() = default;

  /// The state is that of `gen.step()`, which may be an earlier step than the last one seen.
  virtual void after_restore(generation_context& /*gen*/, restored_from /*source*/) {}

  /// The collectives of step `gen.step() + 1` are complete, and the state has not changed yet.
  virtual void before_vote(generation_context& /*gen*/, const step_report& /*report*/,
                           step_vote& /*mine*/) {}

  /// Step `gen.step()` is committed. The state stands still until `release_state`.
  virtual void after_update(generation_context& /*gen*/, const committed_step& /*step*/) {}

  /// The loop is over. It runs again in the next generation if a fault interrupts the finish.
  virtual void finish(generation_context& /*gen*/) {}

  /// Adds fields to a `restore`, `step` or `finish` event. `vote` is empty except for a step.
  virtual void annotate(event& /*news*/, const step_vote& /*vote*/) {}

  /// Waits until nothing of this component's reads the state in the background. Not collective.
  virtual void release_state() noexcept {}
};

namespace detail {
struct job_context;

/// The order in which components' hooks are called.
enum class hook_order : std::uint8_t {
  watchdog,  ///< It explains the last hang before a restore begins.
  health,
  user,        ///< It sees a step before anything can end the generation on purpose.
  corruption,  ///< Nothing is saved before it has been judged.
  recovery,
  snapshots,
  checkpointing,
  commands,  ///< These two end generations, so the state must be safe by then.
  drain,
  metrics,  ///< It counts what the others have cost.
};

/// How to make a component once its job exists. `make` may give null, to leave it out after all.
struct component_factory {
  std::string name;
  hook_order order;
  std::function<std::shared_ptr<component>(job_context&)> make;
};
}  // namespace detail

/// The components that a job is to have. Only among the program's own does their order matter.
class component_list {
 public:
  component_list() = default;
  explicit component_list(detail::component_factory one) : factories_{std::move(one)} {}

  /// A list of one of the program's own.
  template <std::derived_from<component> Component>
  component_list(Component own)
      : component_list{{Component::name, detail::hook_order::user,
                        [made = std::make_shared<Component>(std::move(own))](
                            detail::job_context& /*job*/) { return made; }}} {}

  /// Throws `config_error` if a name comes twice.
  component_list& operator+=(const component_list& more) {
    for (const auto& each : more.factories_) {
      if (find(each.name) != factories_.end()) {
        throw config_error{"a job can have only one component called '" + each.name + "'"};
      }
      const auto is_later = [&](const auto& other) { return other.order > each.order; };
      factories_.insert(std::ranges::find_if(factories_, is_later), each);
    }
    return *this;
  }

  /// Throws `config_error` if there is none of that name.
  [[nodiscard]] component_list without(const std::string& name) const {
    auto rest = *this;
    const auto found = rest.find(name);
    if (found == rest.factories_.end()) {
      std::string names;
      for (const auto& each : factories_) names += (names.empty() ? "" : ", ") + each.name;
      throw config_error{"there is no component '" + name + "' to leave out, only: " + names};
    }
    rest.factories_.erase(found);
    return rest;
  }

  const std::vector<detail::component_factory>& factories() const { return factories_; }

 private:
  std::vector<detail::component_factory>::iterator find(const std::string& name) {
    return std::ranges::find(factories_, name, &detail::component_factory::name);
  }

  std::vector<detail::component_factory> factories_;
};

}  // namespace stint
