#include <stint/elastic/checkpointing.hpp>
#include <stint/elastic/detail/checkpointing/checkpointing_component.hpp>

namespace stint::components {

component_list checkpointing(const checkpointing_options& setup) {
  return detail::builtin<detail::checkpointing_component>(detail::hook_order::checkpointing, setup);
}

}  // namespace stint::components
