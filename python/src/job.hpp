#pragma once

// Binds `stint::job`.
#include <nanobind/stl/shared_ptr.h>

#include <csignal>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/net/detail/interfaces.hpp>
#include <stint/store/wrappers.hpp>

#include "generation.hpp"
#include "stores.hpp"

namespace binding {

using text_map = std::map<std::string, std::string>;

/// A job, and the generation that `join` has given. Its destructor waits for the library's threads,
/// which may need the GIL, so Python calls `close` first.
class job_handle {
 public:
  /// `settings` stand in for variables of the process.
  job_handle(const text_map& settings, const std::vector<std::pair<std::string, int>>& axes,
             const text_map& fingerprint, std::function<bool(int)> legal_size,
             std::function<void(int)> warm_up) {
    auto variables = stint::environment::of_process();
    for (const auto& [name, value] : settings) variables.set(name, value);
    auto setup = stint::options::from_environment(variables);
    setup.stores = known_stores();
    setup.wrap_checkpoints = stint::store_wrappers{variables};
    setup.axes.clear();
    for (const auto& [name, size] : axes) setup.axes.push_back({name, size});
    setup.fingerprint = fingerprint;
    setup.legal_size = std::move(legal_size);
    setup.warm_up = [given = std::move(warm_up)](const stint::mesh& wanted) {
      given(wanted.size());
    };
    job_.emplace(setup);
    streams_ = std::make_shared<streams>(job_->device());
    address = stint::detail::listening_address(setup.address).ip();
    local_rank = setup.local_rank;
    has_fixed_size = setup.min_ranks == setup.ranks;
#ifdef ON_NCCL
    gpu = job_->device().ordinal();
#endif
  }

  void run(const nb::callable& body) {
    job_.value().run([&](generation& gen) {
      const auto handle = std::make_shared<generation_handle>(gen, streams_);
      const stint::registration end{[&] { handle->end(); }};
      call(body, handle);
    });
  }

  std::shared_ptr<generation_handle> join() {
    joined_ = job_.value().join();
    if (joined_) handle_ = std::make_shared<generation_handle>(*joined_, streams_);
    return handle_;
  }

  void close() {
    if (handle_) handle_->end();
    joined_.reset();
    job_.reset();
  }

  std::string address;
  int local_rank = 0;
  bool has_fixed_size = false;
  std::optional<int> gpu;

 private:
  std::shared_ptr<streams> streams_;
  std::optional<stint::job<backend>> job_;
  std::optional<generation> joined_;
  std::shared_ptr<generation_handle> handle_;
};

inline void bind_job(nb::module_& module) {
  nb::class_<job_handle>(module, "Job")
      .def(nb::init<text_map, std::vector<std::pair<std::string, int>>, text_map,
                    std::function<bool(int)>, std::function<void(int)>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), without_gil{})
      .def_ro("address", &job_handle::address)
      .def_ro("local_rank", &job_handle::local_rank)
      .def_ro("has_fixed_size", &job_handle::has_fixed_size)
      .def_ro("gpu", &job_handle::gpu)
      .def("run", &job_handle::run, without_gil{})
      .def("join", &job_handle::join, without_gil{})
      .def("close", &job_handle::close, without_gil{});

  module.def("report", [](nb::handle exception) {
    return stint::guarded_main([&] { throw_if_librarys(exception); });
  });
  // A job's handler of SIGINT removes itself when it is called.
  module.def("handles_interrupts", [] {
    struct sigaction action{};
    return ::sigaction(SIGINT, nullptr, &action) == 0 && action.sa_handler != SIG_DFL;
  });
}

}  // namespace binding
