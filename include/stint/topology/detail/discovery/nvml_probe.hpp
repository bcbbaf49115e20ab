#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include <stint/core/detail/random.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/discovery/nvml_library.hpp>

namespace stint::detail {

/// The IMEX channels that this process may open.
inline std::vector<int> imex_channels_in(const std::string& folder) {
  constexpr std::string_view prefix = "channel";
  std::vector<int> channels;
  for (const auto& name : names_in(folder)) {
    const auto path = fmt::format("{}/{}", folder, name);
    if (!name.starts_with(prefix) || ::access(path.c_str(), R_OK) != 0) continue;
    if (const auto number = integer_in<int>(name.substr(prefix.size())))
      channels.push_back(*number);
  }
  std::ranges::sort(channels);
  return channels;
}

/// Asks NVML about the GPUs that this process may use, which thereby get a UUID. It starts no CUDA
/// context.
class nvml_probe {
 public:
  /// Returns the host's NVLink domain: empty if the driver says that it has none, and no value if
  /// the driver does not say.
  static std::optional<std::string> add_to(topology::host& host) {
    nvml_probe probe{host};
    const auto& nvml = probe.nvml_;
    if (!nvml.file) {
      probe.note(nvml.file.problem());
      return std::nullopt;
    }
    if (!probe.succeeds(nvml.started, "cannot start")) return std::nullopt;
    unsigned count = 0;
    if (!probe.succeeds(nvml.count(&count), "cannot count the GPUs")) return std::nullopt;
    for (unsigned index = 0; index < count; ++index) probe.add_gpu(index);
    host.imex_channels = imex_channels_in("/dev/nvidia-caps-imex-channels");
    return probe.domain_;
  }

 private:
  explicit nvml_probe(topology::host& host) : host_{&host} {}

  void note(const std::string& cause) const {
    auto& unknowns = host_->unknowns;
    const auto line = "NVML: " + cause;
    if (std::ranges::count(unknowns, line) == 0) unknowns.push_back(line);
  }

  bool succeeds(nvml::status status, const std::string& otherwise) const {
    if (status != nvml::success) note(otherwise + ": " + nvml_.text_of(status));
    return status == nvml::success;
  }

  topology::gpu& gpu_at(const std::string& address) const {
    for (auto& known : host_->gpus) {
      if (known.pci.address == address) return known;
    }
    return host_->gpus.emplace_back(topology::gpu{.pci = {.address = address}});
  }

  void add_gpu(unsigned index) {
    const auto silent = fmt::format("GPU {} does not answer", index);
    nvml::device device = nullptr;
    nvml::pci_info pci{};
    if (!succeeds(nvml_.handle(index, &device), silent)) return;
    if (!succeeds(nvml_.pci(device, &pci), silent)) return;
    auto& gpu = gpu_at(pci.address());

    std::array<char, 96> text{};
    if (succeeds(nvml_.uuid(device, text.data(), text.size()), silent)) gpu.uuid = text.data();
    if (nvml_.name(device, text.data(), text.size()) == nvml::success) gpu.model = text.data();
    if (nvml::memory_info memory{}; nvml_.memory(device, &memory) == nvml::success) {
      gpu.memory_bytes = memory.total;
    }
    if (int major = 0, minor = 0; nvml_.capability(device, &major, &minor) == nvml::success) {
      gpu.compute_capability = 10 * major + minor;
    }
    if (unsigned id = 0; nvml_.module(device, &id) == nvml::success) gpu.module = id;
    if (unsigned on = 0; nvml_.c2c(device, &on) == nvml::success) gpu.has_c2c = on != 0;
    gpu.nvlinks = count_links(device);
    read_platform(device);
    read_fabric(device, gpu);
  }

  std::optional<int> count_links(nvml::device device) const {
    constexpr unsigned most_links = 36;
    std::optional<int> up;
    for (unsigned link = 0; link < most_links; ++link) {
      int is_up = 0;
      if (nvml_.link_state(device, link, &is_up) != nvml::success) continue;
      up = up.value_or(0) + (is_up != 0 ? 1 : 0);
    }
    return up;
  }

  void read_platform(nvml::device device) const {
    for (const unsigned version : {nvml::platform_info::v2, nvml::platform_info::v1}) {
      nvml::platform_info info{};
      info.version = version;
      if (nvml_.platform(device, &info) != nvml::success) continue;
      constexpr std::uint8_t unset = 0xff;
      if (info.tray != unset) host_->tray = info.tray;
      if (info.slot != unset) host_->slot = info.slot;
      return;
    }
  }

  void read_fabric(nvml::device device, topology::gpu& gpu) {
    nvml::fabric_info info{};
    const auto status = nvml_.query_fabric(device, info);
    if (status != nvml::not_supported && !succeeds(status, "cannot ask about the fabric")) return;
    if (info.state.stage != nvml::fabric_not_supported) {
      const bool has_ended = info.state.stage == nvml::fabric_completed;
      const auto failed = fmt::format("GPU {} has not joined its fabric", gpu.pci.address);
      if (!has_ended) note(failed + " yet");
      gpu.fabric = {.cluster_uuid = spell_uuid(info.state.cluster_uuid),
                    .clique = info.state.clique,
                    .is_complete = has_ended && succeeds(info.state.outcome, failed),
                    .is_healthy = health_of(info)};
    }
    const auto domain = gpu.fabric ? gpu.fabric->domain() : std::string{};
    if (domain_ && *domain_ != domain) note("the GPUs are not all in one NVLink domain");
    domain_ = domain_.value_or(domain) == domain ? domain : std::string{};
  }

  static std::optional<bool> health_of(const nvml::fabric_info& info) {
    if (info.health_summary != 0) return info.health_summary == nvml::fabric_info::healthy;
    const bool is_faulty = info.is_unhealthy() || info.has(nvml::fabric_info::route_recovery) ||
                           info.has(nvml::fabric_info::degraded_bandwidth);
    return (info.health_mask & 0xfffU) != 0 ? std::optional{!is_faulty} : std::nullopt;
  }

  static std::string spell_uuid(const std::array<std::uint8_t, 16>& bytes) {
    auto text = to_hex(std::as_bytes(std::span{bytes}));
    for (const std::size_t dash : {8U, 13U, 18U, 23U}) text.insert(dash, 1, '-');
    return text;
  }

  topology::host* host_;
  nvml::library nvml_;
  std::optional<std::string> domain_;
};

}  // namespace stint::detail
