// A libnvidia-ml.so.1 that answers from the `nvidia-smi -q -x` file that NVML_DOUBLE_FILE names.
// Without one, the driver is not loaded. The file's driver version decides which structs are known.
// A <gpu> may also hold what nvidia-smi leaves out: <compute_cap>, <nvlinks> with a digit for each
// link, <xid> for an event that is still to be taken, and <lost/>. A call that finds a GPU by its
// UUID reads the file again, so that a test can change it. Any thread may call.
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <pugixml.hpp>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/environment.hpp>
#include <stint/topology/detail/discovery/nvml_library.hpp>

using namespace stint::detail::nvml;

namespace {

constexpr status invalid_argument = 2;
constexpr status insufficient_size = 7;
constexpr status driver_not_loaded = 9;
constexpr status timeout = 10;
constexpr status not_found = 6;
constexpr status version_mismatch = 25;

struct driver {
  std::mutex mutex;  ///< For the file and its elements.
  pugi::xml_document file;
  std::vector<pugi::xml_node> gpus;
  std::array<char, 64> handles{};  ///< Their addresses outlast a new reading of the file.
  std::uint64_t last_xid = 0;
  std::atomic<int> version = 0;
  std::atomic<int> users = 0;

  ~driver() {
    if (users != 0) std::abort();
  }
};

driver& loaded() {
  static driver only;
  return only;
}

std::string text_at(device gpu, const char* path) {
  if (loaded().users == 0) std::abort();
  const std::scoped_lock lock{loaded().mutex};
  const auto index =
      static_cast<std::size_t>(reinterpret_cast<char*>(gpu) - loaded().handles.data());
  const std::string text = loaded().gpus.at(index).first_element_by_path(path).child_value();
  return text == "N/A" ? "" : text;
}

template <class Number>
status read(device gpu, const char* path, Number* into, int base = 10) {
  const auto text = text_at(gpu, path);
  if (text.empty()) return not_supported;
  *into = static_cast<Number>(std::stoull(text, nullptr, base));
  return success;
}

status copy(device gpu, const char* path, char* into, unsigned size) {
  const auto text = text_at(gpu, path);
  if (text.size() >= size) return insufficient_size;
  into[text.copy(into, size)] = '\0';
  return success;
}

/// The place of the element's text among the `words`, from 1, and 0 for any other.
unsigned code_of(device gpu, const char* path, std::initializer_list<const char*> words) {
  unsigned code = 0;
  for (const char* word : words) {
    ++code;
    if (text_at(gpu, path) == word) return code;
  }
  return 0;
}

bool load() {
  const auto path = stint::environment::of_process().text("NVML_DOUBLE_FILE");
  const std::scoped_lock lock{loaded().mutex};
  if (!path || !loaded().file.load_file(path->c_str())) return false;
  const auto log = loaded().file.child("nvidia_smi_log");
  loaded().gpus.assign(log.children("gpu").begin(), log.children("gpu").end());
  loaded().version = std::stoi(log.child_value("driver_version"));
  return true;
}

status handle_at(std::size_t index, device* gpu) {
  if (index >= loaded().gpus.size()) return invalid_argument;
  if (!loaded().gpus[index].child("lost").empty()) return gpu_is_lost;
  *gpu = reinterpret_cast<device>(&loaded().handles.at(index));
  return success;
}

}  // namespace

struct stint::detail::nvml::opaque_event_set {
  device gpu = nullptr;
};

extern "C" {

status nvmlInit_v2() {
  if (!load()) return driver_not_loaded;
  ++loaded().users;
  return success;
}

status nvmlShutdown() {
  --loaded().users;
  return success;
}

const char* nvmlErrorString(status code) {
  switch (code) {
    case driver_not_loaded:
      return "Driver Not Loaded";
    case timeout:
      return "Timeout";
    case function_not_found:
      return "Function Not Found";
    case gpu_is_lost:
      return "GPU is lost";
    default:
      return "Unknown Error";
  }
}

status nvmlDeviceGetCount_v2(unsigned* count) {
  const std::scoped_lock lock{loaded().mutex};
  *count = static_cast<unsigned>(loaded().gpus.size());
  return success;
}

status nvmlDeviceGetHandleByIndex_v2(unsigned index, device* gpu) {
  const std::scoped_lock lock{loaded().mutex};
  return handle_at(index, gpu);
}

status nvmlDeviceGetPciInfo_v3(device gpu, pci_info* pci) {
  read(gpu, "pci/pci_domain", &pci->domain, 16);
  read(gpu, "pci/pci_device", &pci->slot, 16);
  return read(gpu, "pci/pci_bus", &pci->bus, 16);
}

status nvmlDeviceGetName(device gpu, char* into, unsigned size) {
  return copy(gpu, "product_name", into, size);
}

status nvmlDeviceGetUUID(device gpu, char* into, unsigned size) {
  return copy(gpu, "uuid", into, size);
}

status nvmlDeviceGetMemoryInfo(device gpu, memory_info* memory) {
  const auto result = read(gpu, "fb_memory_usage/total", &memory->total);
  memory->total <<= 20U;
  return result;
}

status nvmlDeviceGetCudaComputeCapability(device gpu, int* major, int* minor) {
  const auto result = read(gpu, "compute_cap", major);
  if (result == success) *minor = text_at(gpu, "compute_cap").back() - '0';
  return result;
}

status nvmlDeviceGetNvLinkState(device gpu, unsigned link, int* is_up) {
  const auto links = text_at(gpu, "nvlinks");
  if (link >= links.size()) return links.empty() ? not_supported : invalid_argument;
  *is_up = links[link] - '0';
  return success;
}

status nvmlDeviceGetGpuFabricInfo(device gpu, fabric_state* state) {
  const auto stage = code_of(gpu, "fabric/state", {"Not Started", "In Progress", "Completed"});
  if (stage == 0) return not_supported;
  state->stage = static_cast<std::uint8_t>(stage);
  state->outcome = text_at(gpu, "fabric/status") == "Success" ? success : timeout;
  // Only a probe that has succeeded tells the domain.
  if (stage != fabric_completed || state->outcome != success) return success;
  auto digits = text_at(gpu, "fabric/clusterUuid");
  std::erase(digits, '-');
  for (std::size_t i = 0; 2 * i < digits.size(); ++i) {
    state->cluster_uuid.at(i) =
        static_cast<std::uint8_t>(std::stoi(digits.substr(2 * i, 2), nullptr, 16));
  }
  read(gpu, "fabric/cliqueId", &state->clique);
  return success;
}

status nvmlDeviceGetGpuFabricInfoV(device gpu, fabric_info* info) {
  if (info->version == fabric_info::v3 && loaded().version >= 580) {
    info->health_summary = static_cast<std::uint8_t>(
        code_of(gpu, "fabric/health/summary", {"Healthy", "Unhealthy", "Limited Capacity"}));
  } else if (info->version != fabric_info::v2) {
    return version_mismatch;
  }
  info->health_mask =
      code_of(gpu, "fabric/health/bandwidth", {"Degraded", "Full"}) |
      code_of(gpu, "fabric/health/route_recovery_in_progress", {"True", "False"}) << 2U |
      code_of(gpu, "fabric/health/route_unhealthy", {"True", "False"}) << 4U |
      code_of(gpu, "fabric/health/access_timeout_recovery", {"True", "False"}) << 6U;
  return nvmlDeviceGetGpuFabricInfo(gpu, &info->state);
}

status nvmlDeviceGetPlatformInfo(device gpu, platform_info* info) {
  const bool is_known = info->version == platform_info::v1 ||
                        (info->version == platform_info::v2 && loaded().version >= 570);
  if (!is_known) return version_mismatch;
  read(gpu, "platformInfo/slot_number", &info->slot);
  return read(gpu, "platformInfo/tray_index", &info->tray);
}

status nvmlDeviceGetModuleId(device gpu, unsigned* id) {
  return read(gpu, "platformInfo/module_id", id);
}

status nvmlDeviceGetC2cModeInfoV(device gpu, unsigned* is_enabled) {
  const auto mode = code_of(gpu, "c2c_mode", {"Disabled", "Enabled"});
  if (mode == 0) return not_supported;
  *is_enabled = mode - 1;
  return success;
}

status nvmlDeviceGetHandleByUUID(const char* uuid, device* gpu) {
  if (!load()) return driver_not_loaded;
  const std::scoped_lock lock{loaded().mutex};
  for (unsigned index = 0; index < loaded().gpus.size(); ++index) {
    if (std::string{uuid} != loaded().gpus[index].child_value("uuid")) continue;
    return handle_at(index, gpu);
  }
  return not_found;
}

status nvmlDeviceGetTotalEccErrors(device gpu, int kind, int period, std::uint64_t* count) {
  if (kind != 1 || period != 0) return invalid_argument;
  return read(gpu, "ecc_errors/volatile/dram_uncorrectable", count);
}

status nvmlDeviceGetRemappedRows(device gpu, unsigned* corrected, unsigned* uncorrected,
                                 unsigned* is_pending, unsigned* has_failed) {
  read(gpu, "remapped_rows/remapped_row_corr", corrected);
  read(gpu, "remapped_rows/remapped_row_unc", uncorrected);
  *is_pending = code_of(gpu, "remapped_rows/remapped_row_pending", {"Yes"});
  *has_failed = code_of(gpu, "remapped_rows/remapped_row_failure", {"Yes"});
  return success;
}

status nvmlDeviceGetCurrentClocksEventReasons(device gpu, std::uint64_t* reasons) {
  *reasons = 0;
  for (unsigned bit = 0;
       const std::string name :
       {"gpu_idle", "applications_clocks_setting", "sw_power_cap", "hw_slowdown", "sync_boost",
        "sw_thermal_slowdown", "hw_thermal_slowdown", "hw_power_brake_slowdown"}) {
    const auto path = "clocks_event_reasons/clocks_event_reason_" + name;
    *reasons |= code_of(gpu, path.c_str(), {"Active"}) << bit++;
  }
  return success;
}

/// The call succeeds even if a field is unknown, and that field's value is then undefined.
status nvmlDeviceGetFieldValues(device gpu, int count, field_value* values) {
  for (auto& each : std::span{values, static_cast<std::size_t>(count)}) {
    const bool is_known = each.field == field_value::gpu_recovery_action && loaded().version >= 570;
    each.outcome = is_known ? success : not_supported;
    each.rest_of_value = ~0U;
    each.value =
        !is_known
            ? 1
            : code_of(gpu, "gpu_recovery_action",
                      {"Reset", "Reboot", "Drain P2P", "Drain and Reset", "Recover IMEX Domain"});
  }
  return success;
}

status nvmlEventSetCreate(event_set* made) {
  *made = new opaque_event_set;
  return success;
}

status nvmlDeviceRegisterEvents(device gpu, std::uint64_t types, event_set set) {
  if (types != xid_event) return invalid_argument;
  set->gpu = gpu;
  return success;
}

status nvmlEventSetWait_v2(event_set set, event_data* next, unsigned /*milliseconds*/) {
  *next = {set->gpu, xid_event, 0, 0, 0};
  read(set->gpu, "xid", &next->xid);
  return std::exchange(loaded().last_xid, next->xid) != next->xid ? success : timeout;
}

status nvmlEventSetFree(event_set set) {
  delete set;
  return success;
}

}  // extern "C"
