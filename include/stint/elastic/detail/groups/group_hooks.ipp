#include <utility>

#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/groups/group_agreement.hpp>
#include <stint/elastic/detail/groups/group_hooks.hpp>
#include <stint/elastic/detail/groups/group_plan.hpp>

namespace stint::detail {

void group_hooks::agree_on(const planned_split& plan, const std::vector<int>& chosen,
                           const std::function<void()>& make) const {
  auto group = "the group '" + plan.name + "'";
  if (plan.settings != group_settings{}) group += " with " + settings_text(plan.settings);
  gen->require_outside_update([&] { return "for " + group; });
  if (!gen->traffic.is_stopped()) gen->activity.calls().close_with("for " + group);
  const auto agree = [&] { require_same_group(gen->ranks(), group, chosen); };
  gen->activity.wait_for("the others to ask for a new group", agree, false);
  await_members(plan, make);
}

void group_hooks::await_members(const planned_split& plan,
                                const std::function<void()>& make) const {
  gen->require_outside_update([&] { return "for the group '" + plan.name + "'"; });
  gen->activity.wait_for("a new group's communicator", make, false);
}

std::function<void(const operation&)> group_hooks::recorder_for(const planned_split& group) const {
  const auto name = group.name.empty() ? "the world" : group.name;
  auto& log = gen->activity.calls().add(name, group.color, group.place);
  return [*this, &log, name, rank = group.place.index](const operation& request) {
    gen->require_outside_update([&] { return name_of(request.kind) + " on " + name; });
    calls->note(request, rank);
    // After an abort, garbage can lead a rank to other calls.
    if (!gen->traffic.is_stopped()) log.note(request);
  };
}

std::string group_hooks::label_of(const planned_split& group) const {
  if (!group.name.empty()) return group.name;
  for (const auto& [name, size] : gen->mesh().axes()) {
    if (size == gen->mesh().size() && !gen->job->rules.groups.contains(name)) return name;
  }
  return world_name;
}

void group_hooks::probe_with(std::function<std::optional<std::string>()> probe) const {
  gen->activity.probe_with(std::move(probe));
}

}  // namespace stint::detail
