#pragma once

#include <optional>
#include <string>

#include <stint/core/detail/system.hpp>
#include <stint/core/environment.hpp>
#include <stint/topology/binding.hpp>
#include <stint/topology/detail/binding/transport_settings.hpp>
#include <stint/topology/discovery.hpp>

namespace stint::detail {

/// This process and its part of its host.
struct local_process {
  std::string node{};  ///< The physical machine.
  std::string launch_id{};
  int local_rank = 0;
  int local_size = 0;
  std::optional<int> gpu{};  ///< A CUDA ordinal.
  topology::host machine{};
  topology::binding binding{};

  const std::string& host() const { return machine.name; }

  bool has_nvlink() const {
    return !machine.where.nvlink_domain.empty() || (binding.gpu && binding.gpu->nvlinks > 0);
  }

  /// Names the hosts that this one has its fastest network with.
  std::string neighbourhood() const {
    const auto& [domain, switches] = machine.where;
    return !domain.empty() || switches.empty() ? domain : switches.back();
  }
};

/// The physical machine's name, if the variables give one.
/// srun hands a login pod's NODE_NAME on to every task, so under Slurm it says nothing.
inline std::string read_node_name(const environment& variables) {
  if (const auto given = variables.text("STINT_NODE")) return *given;
  if (const auto file = variables.text("STINT_NODE_FILE")) {
    auto name = first_line_of(*file);
    if (name.empty()) throw config_error{"STINT_NODE_FILE, " + *file + ", names no node"};
    return name;
  }
  const bool is_pod = variables.text("KUBERNETES_SERVICE_HOST") && !variables.text("SLURM_JOB_ID");
  return is_pod ? variables.text("NODE_NAME").value_or("") : "";
}

/// How a process is to take its place on its host.
struct binding_request {
  std::string host;  ///< Empty for the scheduler's name, or the machine's.
  topology::location location;
  bool spans_hosts;
  bool binds;
  bool tunes_nccl;
};

/// Discovers the host, and chooses this process's part of it. It also binds the process and exports
/// NCCL's settings, so it comes before any thread starts.
inline local_process occupy_host(local_process self, const binding_request& request) {
  auto variables = environment::of_process();
  if (!self.gpu) variables.set("CUDA_VISIBLE_DEVICES", "");
  self.machine = topology::discover(variables, request.location);
  if (!request.host.empty()) self.machine.name = request.host;
  if (self.node.empty()) self.node = self.host();
  self.binding = topology::choose_binding(self.machine, self.gpu.value_or(self.local_rank),
                                          self.gpu ? 0 : self.local_size, variables);
  if (self.binding.gpu && request.spans_hosts) {
    require_imex_channel(self.machine, *self.binding.gpu, variables);
  }
  if (request.binds) topology::apply(self.binding);
  if (request.tunes_nccl) {
    export_variables(topology::nccl_settings(self.machine, self.binding, variables));
  }
  return self;
}

}  // namespace stint::detail
