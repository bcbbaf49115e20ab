#include <stint/health/detail/health_component.hpp>
#include <stint/health/monitoring.hpp>

namespace stint::components {

component_list health(const health_options& setup) {
  return detail::builtin<detail::health_component>(detail::hook_order::health, setup);
}

}  // namespace stint::components
