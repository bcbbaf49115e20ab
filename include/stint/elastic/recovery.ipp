#include <stint/elastic/detail/recovery/recovery_component.hpp>
#include <stint/elastic/recovery.hpp>

namespace stint::components {

component_list recovery() {
  return detail::builtin<detail::recovery_component>(detail::hook_order::recovery);
}

}  // namespace stint::components
