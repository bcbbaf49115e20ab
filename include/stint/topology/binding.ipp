#include <string>

#include <stint/core/detail/numa.hpp>
#include <stint/core/error.hpp>
#include <stint/topology/binding.hpp>
#include <stint/topology/detail/binding/cpu_binding.hpp>
#include <stint/topology/detail/binding/gpu_choice.hpp>
#include <stint/topology/detail/binding/nic_choice.hpp>
#include <stint/topology/detail/binding/transport_settings.hpp>

namespace stint::topology {

binding choose_binding(const host& machine, int local_rank, int local_size,
                       const environment& variables) {
  if (local_rank < 0 || local_size < 0 || (local_size > 0 && local_rank >= local_size)) {
    throw config_error{"the local rank " + std::to_string(local_rank) + " is not one of " +
                       std::to_string(local_size) + " on a host; local ranks count from 0"};
  }
  const auto rank = static_cast<std::size_t>(local_rank);
  const detail::cpu_choice processors{machine};
  const detail::nic_choice network{machine};
  binding result;
  detail::numa_share share;
  if (const auto choice = detail::choose_gpu(machine, rank, variables)) {
    result.gpu = machine.gpus[choice->index];
    result.gpu_ordinal = static_cast<int>(choice->ordinal);
    result.nics = network.for_gpu(choice->index);
    share = processors.near(result.gpu->pci.numa_node);
  } else {
    share = processors.spread(rank, static_cast<std::size_t>(local_size));
    result.nics = network.for_process(rank, share.memory_node, share.turn);
  }
  result.cpus = std::move(share.cpus);
  result.memory_node = share.memory_node;
  return result;
}

void apply(const binding& chosen) {
  detail::narrow_process_to(chosen.cpus);
  if (chosen.memory_node) detail::prefer_node(*chosen.memory_node);
}

environment nccl_settings(const host& machine, const binding& chosen, const environment& users) {
  if (!chosen.gpu) return {};
  return detail::left_unset_by(users, detail::transport_settings(machine));
}

}  // namespace stint::topology
