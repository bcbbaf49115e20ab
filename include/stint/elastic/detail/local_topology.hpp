#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include <stint/job/options.hpp>
#include <stint/topology/binding.hpp>
#include <stint/topology/detail/binding/transport_settings.hpp>
#include <stint/topology/discovery.hpp>

namespace stint::detail {

/// This process's host, and its part of it.
struct local_topology {
  topology::host machine;
  topology::binding binding;

  /// Also binds the process and exports NCCL's settings. `gpu` is a CUDA ordinal.
  static local_topology occupy(const options& setup, std::optional<int> gpu) {
    auto variables = environment::of_process();
    if (!gpu) variables.set("CUDA_VISIBLE_DEVICES", "");
    local_topology found{topology::discover(variables, setup.location), {}};
    if (!setup.host.empty()) found.machine.name = setup.host;
    found.binding = topology::choose_binding(found.machine, gpu.value_or(setup.local_rank),
                                             gpu ? 0 : setup.local_size, variables);
    const bool spans_hosts = setup.ranks > std::max(setup.local_size, 1);
    if (found.binding.gpu && spans_hosts) {
      require_imex_channel(found.machine, *found.binding.gpu, variables);
    }
    if (setup.bind) topology::apply(found.binding);
    if (setup.tune_nccl) {
      export_variables(topology::nccl_settings(found.machine, found.binding, variables));
    }
    return found;
  }

  bool has_nvlink() const {
    return !machine.where.nvlink_domain.empty() || (binding.gpu && binding.gpu->nvlinks > 0);
  }

  /// Names the hosts that this one has its fastest network with.
  std::string neighbourhood() const {
    const auto& [domain, switches] = machine.where;
    return !domain.empty() || switches.empty() ? domain : switches.back();
  }
};

}  // namespace stint::detail
