// The native module of the Python package. `stint/_host.pyi` describes it.
#include "job.hpp"
#include "state.hpp"
#ifndef ON_NCCL
#include "group.hpp"
#endif

// NOLINTNEXTLINE: the code is nanobind's.
NB_MODULE(MODULE_NAME, module) {
  nanobind::set_leak_warnings(false);  // A program may keep a job until it exits.
  module.attr("release") = std::string{stint::release};
  binding::translate_errors();
  binding::bind_state(module);
  binding::bind_generation(module);
  binding::bind_job(module);
#ifndef ON_NCCL
  binding::bind_group(module);
#endif
}
