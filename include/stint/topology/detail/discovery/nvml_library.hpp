#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <string>

#include <stint/topology/detail/discovery/shared_library.hpp>

// The part of NVML's binary interface that stint uses, so that building needs no CUDA.
namespace stint::detail::nvml {

using device = struct opaque_device*;
using event_set = struct opaque_event_set*;
using status = int;

inline constexpr status success = 0;
inline constexpr status not_supported = 3;
inline constexpr status function_not_found = 13;
inline constexpr status gpu_is_lost = 15;
inline constexpr status reset_required = 16;
inline constexpr std::uint64_t xid_event = 8;
inline constexpr unsigned fabric_not_supported = 0;
inline constexpr unsigned fabric_completed = 3;

constexpr unsigned struct_version(unsigned size, unsigned number) { return size | number << 24U; }

struct pci_info {
  std::array<char, 16> legacy_bus_id;
  unsigned domain, bus, slot, device_id, subsystem_id;
  std::array<char, 32> bus_id;

  std::string address() const {
    std::array<char, 32> text{};
    std::snprintf(text.data(), text.size(), "%04x:%02x:%02x.0", domain, bus, slot);
    return text.data();
  }
};

struct memory_info {
  std::uint64_t total, free, used;
};

/// Version 1, and the start of the later ones.
struct fabric_state {
  std::array<std::uint8_t, 16> cluster_uuid;
  status outcome;
  unsigned clique;
  std::uint8_t stage;
};

struct fabric_info {
  static constexpr unsigned v2 = struct_version(36, 2);  ///< It ends before the summary.
  static constexpr unsigned v3 = struct_version(40, 3);

  // Where each fault's two bits are in the mask: 1 if it is present, 2 if not, and 0 if unknown.
  static constexpr unsigned degraded_bandwidth = 0;
  static constexpr unsigned route_recovery = 2;
  static constexpr unsigned route_unhealthy = 4;
  static constexpr unsigned access_timeout_recovery = 6;

  // The summary, which is 0 if unknown.
  static constexpr std::uint8_t healthy = 1;
  static constexpr std::uint8_t unhealthy = 2;
  static constexpr std::uint8_t limited_capacity = 3;

  unsigned version;
  fabric_state state;
  unsigned health_mask;
  std::uint8_t health_summary;

  bool has(unsigned fault) const { return (health_mask >> fault & 3U) == 1; }

  /// The driver refuses peer access in this state, but not at limited capacity.
  bool is_unhealthy() const {
    if (health_summary != 0) return health_summary == unhealthy;
    const bool is_misconfigured = (health_mask >> 8U & 0xfU) > 1;
    return is_misconfigured || has(route_unhealthy) || has(access_timeout_recovery);
  }
};

/// What a GPU needs after a fault. Later drivers add further kinds of reset.
enum class recovery_action : unsigned {  // NOLINT(performance-enum-size): it is the driver's.
  none,
  reset,
  reboot,
  drain_p2p,
  drain_and_reset,
  recover_imex,
};

/// Whether an operator has to reset the GPU or reboot the host.
constexpr bool needs_reset(recovery_action action) {
  using enum recovery_action;
  return action != none && action != drain_p2p && action != recover_imex;
}

struct field_value {
  static constexpr unsigned gpu_recovery_action = 230;

  unsigned field, scope;
  std::int64_t timestamp, latency;
  int type;
  status outcome;
  unsigned value, rest_of_value;  ///< A union of 8 bytes.
};

/// The two versions differ only in their names.
struct platform_info {
  static constexpr unsigned v1 = struct_version(44, 1);
  static constexpr unsigned v2 = struct_version(44, 2);

  unsigned version;
  std::array<std::uint8_t, 16> guid, chassis;
  std::uint8_t slot, tray, host, peer_type, module;
};

struct event_data {
  device source;
  std::uint64_t type, xid;
  unsigned gpu_instance, compute_instance;
};

static_assert(sizeof(pci_info) == 68 && sizeof(fabric_info) == 40 && sizeof(platform_info) == 44 &&
              sizeof(field_value) == 40);

/// A call that an old driver lacks answers `function_not_found`.
template <class... Arguments>
class call {
 public:
  call(shared_library::symbol found) : function_{found} {}

  status operator()(Arguments... arguments) const {
    return function_ != nullptr ? function_(arguments...) : function_not_found;
  }

 private:
  status (*function_)(Arguments...);
};

/// NVML, started for as long as this object lives.
struct library {
  shared_library file{"libnvidia-ml.so.1"};
  call<> init = file.find("nvmlInit_v2");
  call<> shutdown = file.find("nvmlShutdown");
  call<unsigned*> count = file.find("nvmlDeviceGetCount_v2");
  call<unsigned, device*> handle = file.find("nvmlDeviceGetHandleByIndex_v2");
  call<device, pci_info*> pci = file.find("nvmlDeviceGetPciInfo_v3");
  call<device, char*, unsigned> name = file.find("nvmlDeviceGetName");
  call<device, char*, unsigned> uuid = file.find("nvmlDeviceGetUUID");
  call<device, memory_info*> memory = file.find("nvmlDeviceGetMemoryInfo");
  call<device, int*, int*> capability = file.find("nvmlDeviceGetCudaComputeCapability");
  call<device, unsigned, int*> link_state = file.find("nvmlDeviceGetNvLinkState");
  call<device, fabric_info*> fabric = file.find("nvmlDeviceGetGpuFabricInfoV");
  call<device, fabric_state*> fabric_v1 = file.find("nvmlDeviceGetGpuFabricInfo");
  call<device, platform_info*> platform = file.find("nvmlDeviceGetPlatformInfo");
  call<device, unsigned*> module = file.find("nvmlDeviceGetModuleId");
  call<device, unsigned*> c2c = file.find("nvmlDeviceGetC2cModeInfoV");
  call<const char*, device*> handle_of_uuid = file.find("nvmlDeviceGetHandleByUUID");
  call<device, int, int, std::uint64_t*> ecc_errors = file.find("nvmlDeviceGetTotalEccErrors");
  call<device, unsigned*, unsigned*, unsigned*, unsigned*> remapped_rows =
      file.find("nvmlDeviceGetRemappedRows");
  call<device, std::uint64_t*> slowdowns = file.find("nvmlDeviceGetCurrentClocksEventReasons");
  call<event_set*> make_events = file.find("nvmlEventSetCreate");
  call<device, std::uint64_t, event_set> watch = file.find("nvmlDeviceRegisterEvents");
  call<event_set, event_data*, unsigned> next_event = file.find("nvmlEventSetWait_v2");
  call<event_set> free_events = file.find("nvmlEventSetFree");
  call<device, int, field_value*> fields = file.find("nvmlDeviceGetFieldValues");

  status started = init();

  library() = default;
  library(const library&) = delete;
  library& operator=(const library&) = delete;
  ~library() {
    if (started == success) shutdown();
  }

  /// Asks with the newest version of the call that the driver has. Missing fields stay zero.
  status query_fabric(device gpu, fabric_info& info) const {
    auto result = function_not_found;
    for (const unsigned version : {fabric_info::v3, fabric_info::v2}) {
      info = {};
      info.version = version;
      result = fabric(gpu, &info);
      if (result == success) return result;
    }
    info = {};
    const auto oldest = fabric_v1(gpu, &info.state);
    return oldest == function_not_found ? result : oldest;
  }

  /// `none` if the driver is too old to tell.
  recovery_action recovery_action_of(device gpu) const {
    field_value asked{};
    asked.field = field_value::gpu_recovery_action;
    const bool is_known = fields(gpu, 1, &asked) == success && asked.outcome == success;
    return is_known ? recovery_action{asked.value} : recovery_action::none;
  }

  std::string text_of(status code) const {
    const char* (*const explain)(status) = file.find("nvmlErrorString");
    const std::string text = explain != nullptr ? explain(code) : "";
    // The toolkit's stub explains every error with a banner.
    const bool is_a_line = !text.empty() && text.find('\n') == std::string::npos;
    return is_a_line ? text : "error " + std::to_string(code);
  }
};

}  // namespace stint::detail::nvml
