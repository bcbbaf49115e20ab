#include <stint/elastic/detail/watchdog/watchdog_component.hpp>
#include <stint/elastic/watchdog.hpp>

namespace stint::components {

component_list watchdog(const watchdog_options& setup) {
  return detail::builtin<detail::watchdog_component>(detail::hook_order::watchdog, setup);
}

}  // namespace stint::components
