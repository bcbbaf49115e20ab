// Linked with the minimal example, header-only: both include the library and use it, so a
// definition that is not inline fails the link.
#include <stint/launch/launcher.hpp>
#include <stint/stint.hpp>

int run_elsewhere() {
  stint::job<stint::host>{stint::options::from_environment()}.run([](auto& /*gen*/) {});
  return stint::launch({});
}
