#include <stint/control/commands.hpp>
#include <stint/control/detail/command_component.hpp>

namespace stint::components {

component_list commands() {
  return detail::builtin<detail::command_component>(detail::hook_order::commands);
}

}  // namespace stint::components
