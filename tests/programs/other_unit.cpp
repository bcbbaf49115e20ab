// Linked with the minimal example, header-only: both include and use everything, so a definition
// that is not inline fails the link.
#include <stint/stint.hpp>

int run_elsewhere() {
  stint::job<stint::host>{stint::options::from_environment()}.run([](auto& /*gen*/) {});
  return stint::launch({});
}
