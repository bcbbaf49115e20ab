#include <stint/elastic/detail/events/metrics_component.hpp>
#include <stint/elastic/metrics.hpp>

namespace stint::components {

component_list metrics(const metrics_options& setup) {
  return detail::builtin<detail::metrics_component>(detail::hook_order::metrics, setup);
}

}  // namespace stint::components
