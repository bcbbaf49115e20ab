#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <stint/elastic/component.hpp>
#include <stint/elastic/detail/generation_state.hpp>

namespace stint::detail {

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
};

/// A list of one component, which is made from its job and `arguments`.
template <std::derived_from<builtin_component> Component>
component_list builtin(hook_order order, const auto&... arguments) {
  return component_list{{Component::name, order, [=](job_context& job) {
                           return std::make_shared<Component>(job, arguments...);
                         }}};
}

}  // namespace stint::detail
