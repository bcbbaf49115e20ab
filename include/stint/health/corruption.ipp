#include <stint/health/corruption.hpp>
#include <stint/health/detail/corruption_component.hpp>

namespace stint::components {

component_list corruption(const health_options& setup) {
  return detail::builtin<detail::corruption_component>(detail::hook_order::corruption, setup);
}

}  // namespace stint::components
