// Linked with the minimal example, header-only: both include the library and use it, so a
// definition that is not inline fails the link.
#include <stint/checkpoint/pretrained.hpp>
#include <stint/data/data_loader.hpp>
#include <stint/job/control.hpp>
#include <stint/launch/launcher.hpp>
#include <stint/stint.hpp>
#include <stint/store/wrappers.hpp>

int run_elsewhere() {
  stint::job<stint::host>{stint::options::from_environment()}.run([](auto& /*gen*/) {});
  return stint::launch({});
}
