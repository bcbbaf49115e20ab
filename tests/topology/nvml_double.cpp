// A libnvidia-ml.so.1 that answers from the `nvidia-smi -q -x` file that NVML_DOUBLE_FILE names.
// Without one, the driver is not loaded. The file's driver version decides which structs are known.
// A <gpu> may also hold what nvidia-smi leaves out: <compute_cap>, <nvlinks> with a digit for each
// link, and <lost/>.
#include <cstdio>
#include <cstdlib>
#include <pugixml.hpp>
#include <string>
#include <vector>

#include <stint/core/environment.hpp>
#include <stint/topology/detail/nvml_library.hpp>

using namespace stint::detail::nvml;

namespace {

constexpr status invalid_argument = 2;
constexpr status insufficient_size = 7;
constexpr status driver_not_loaded = 9;
constexpr status timeout = 10;
constexpr status gpu_is_lost = 15;
constexpr status version_mismatch = 25;

struct driver {
  pugi::xml_document file;
  std::vector<pugi::xml_node> gpus;
  int version = 0;
  int users = 0;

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
  const std::string text =
      reinterpret_cast<pugi::xml_node*>(gpu)->first_element_by_path(path).child_value();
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

}  // namespace

extern "C" {

status nvmlInit_v2() {
  const auto path = stint::environment::of_process().text("NVML_DOUBLE_FILE");
  if (!path || !loaded().file.load_file(path->c_str())) return driver_not_loaded;
  const auto log = loaded().file.child("nvidia_smi_log");
  loaded().gpus.assign(log.children("gpu").begin(), log.children("gpu").end());
  loaded().version = std::stoi(log.child_value("driver_version"));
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
  *count = static_cast<unsigned>(loaded().gpus.size());
  return success;
}

status nvmlDeviceGetHandleByIndex_v2(unsigned index, device* gpu) {
  if (index >= loaded().gpus.size()) return invalid_argument;
  if (!loaded().gpus[index].child("lost").empty()) return gpu_is_lost;
  *gpu = reinterpret_cast<device>(&loaded().gpus[index]);
  return success;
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

}  // extern "C"
