#include <memory>

#include <stint/elastic/detail/snapshot/snapshot_component.hpp>
#include <stint/elastic/snapshots.hpp>

namespace stint::components {

component_list snapshots(const snapshot_options& setup) {
  using detail::snapshot_component;
  return component_list{
      {snapshot_component::name, detail::hook_order::snapshots, [setup](detail::job_context& job) {
         return setup.snapshots ? std::make_shared<snapshot_component>(job, setup) : nullptr;
       }}};
}

}  // namespace stint::components
