#include <functional>

#include <stint/core/run_program.hpp>
#include <stint/health/checks.hpp>
#include <stint/health/detail/checks/driver_checks.hpp>
#include <stint/health/detail/checks/gpu_load.hpp>
#include <stint/health/detail/checks/host_checks.hpp>
#include <stint/health/detail/checks/rdma_write.hpp>
#include <stint/health/detail/monitor/kernel_log.hpp>
#include <stint/health/detail/remediation.hpp>
#include <stint/metrics/event_log.hpp>
#include <stint/topology/discovery.hpp>

namespace stint {
namespace detail {

inline void check_kernel_log(check_result& result, const std::string& path) {
  kernel_log log{path};
  if (!log.problem().empty()) return result.note(check_status::skipped, log.problem());
  const auto found = findings_in_kernel_log(log.recent_lines(std::chrono::hours{1}), {});
  if (found.empty()) result.note(check_status::pass, "no Xid in " + path);
  for (const auto& each : found) result.note(status_of(each), each.evidence);
}

inline void check_dcgm(check_result& result) {
  const auto run = run_program({"dcgmi", "diag", "-r", "1"}, std::chrono::minutes{5});
  if (!run.was_found) return result.note(check_status::skipped, "dcgmi is not installed");
  if (run.output.find("host engine") != std::string::npos && !run.failure.empty()) {
    return result.note(check_status::skipped, "dcgmi cannot reach its host engine");
  }
  for (const auto& line : separated_by('\n', run.output)) {
    if (line.find("| Fail") == std::string::npos) continue;
    const auto cells = separated_by('|', line);
    result.note(check_status::fail,
                cells.at(1) + ": " + cells.at(std::min<std::size_t>(2, cells.size() - 1)));
  }
  if (!run.failure.empty()) result.note(check_status::fail, run.failure);
  if (result.detail.empty()) result.note(check_status::pass, "level 1");
}

std::vector<check_result> run_checks(const check_target& target, const check_options& setup) {
  const expectations wanted{setup.expect};
  const bool is_full = setup.depth == check_depth::full;
  std::vector<check_result> results;
  if (setup.depth == check_depth::none) return results;
  const auto run = [&](const char* name, const std::function<void(check_result&)>& check) {
    auto& result = results.emplace_back(check_result{name});
    try {
      check(result);
    } catch (const error& problem) {
      result.note(check_status::fail, problem.what());
    }
    // A process that has a GPU may only have filled its memory.
    if (result.status != check_status::skipped || !wanted.depend_on(name)) return;
    result.note(target.ordinal ? check_status::warn : check_status::fail,
                "so what is expected cannot be confirmed");
  };
  run("cpu_gemm", [&](auto& result) { check_cpu_gemm(result, is_full, wanted); });
  run("host_memory", [&](auto& result) { check_host_memory(result, is_full, wanted); });
  if (target.uses_gpus || wanted.of("gpus")) {
    run("gpu_state", [&](auto& result) { check_gpu_state(result, target, wanted); });
  }
  if (target.uses_gpus) {
    run(fabric_check, [&](auto& result) { check_nvlink(result, target, wanted); });
    const gpu_load load{target, is_full, wanted};
    run("gpu_gemm", [&](auto& result) { load.check_gemm(result); });
    run("gpu_bandwidth", [&](auto& result) { load.check_bandwidth(result); });
  }
  const auto ports = read_ports(setup.infiniband_sysfs);
  run("rdma_ports", [&](auto& result) { check_ports(result, ports, wanted); });
  run("rdma_counters", [&](auto& result) { check_port_counters(result, ports); });
  run("partition_keys", [&](auto& result) { check_partition_keys(result, ports, wanted); });
  if (!is_full) return results;
  run("rdma_write", [&](auto& result) { check_rdma_write(result, target.nics); });
  if (!target.is_host_leader) return results;
  run("kernel_log", [&](auto& result) { check_kernel_log(result, setup.kernel_log); });
  run("dcgm", check_dcgm);
  run("storage", [&](auto& result) { check_storage(result, target.storage, wanted); });
  return results;
}

}  // namespace detail

std::vector<check_result> check_host(const check_options& setup,
                                     const std::optional<any_store>& storage) {
  const auto machine = topology::discover();
  return detail::run_checks(
      {.machine = machine, .gpus = machine.gpus, .nics = machine.nics, .storage = storage}, setup);
}

void admit_host(const run_admission& to, const std::function<std::vector<check_result>()>& check) {
  event_log log{to.run};
  detail::remediation remedies{
      to.rules,
      {topology::discover().where.nvlink_domain, to.node.empty() ? to.host : to.node, to.host},
      to.hosts,
      to.rendezvous,
      [&](const event& news) { log.record(news); }};
  detail::await_fabric("", to.rules.fabric_timeout, [&](const auto& status, seconds waited) {
    if (waited == seconds{0}) remedies.announce_wait(status);
    return true;
  });
  remedies.admit(check());
  log.flush(seconds{10});
}

}  // namespace stint
