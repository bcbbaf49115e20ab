#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/detail/files/xml.hpp>

// Reads the output of `nvidia-smi -q -x`.
namespace stint::detail::files::smi_xml {

/// Drivers differ in how they spell a name, so `key` is its letters in lower case.
inline pugi::xml_node child(pugi::xml_node parent, std::string_view key) {
  return parent.find_child([&](pugi::xml_node each) { return normalised(each.name()) == key; });
}

/// Empty for each way in which nvidia-smi says that it does not know.
inline std::string_view text(pugi::xml_node parent, std::string_view key) {
  const auto value = trimmed(child(parent, key).child_value());
  for (const char* placeholder : {"N/A", "Not Supported", "Unknown", "Insufficient Permissions",
                                  "GPU is lost", "requires reset", "deprecated"}) {
    if (contains(value, placeholder)) return {};
  }
  return value;
}

inline std::optional<bool> is(pugi::xml_node parent, const char* key, std::string_view wanted) {
  const auto value = text(parent, key);
  return value.empty() ? std::nullopt : std::optional{lowered(value) == wanted};
}

template <class Integer>
std::optional<Integer> number(const xml_file& xml, pugi::xml_node parent, const char* key,
                              std::string_view unit = {}) {
  auto value = text(parent, key);
  if (value.ends_with(unit)) value.remove_suffix(unit.size());
  return xml.number<Integer>(child(parent, key), child(parent, key).name(), value);
}

inline std::optional<topology::nvlink_fabric> fabric_in(const xml_file& xml,
                                                        pugi::xml_node fabric) {
  const auto is_completed = is(fabric, "state", "completed");
  if (!is_completed) return std::nullopt;
  topology::nvlink_fabric result{lowered(text(fabric, "clusteruuid"))};
  const auto& uuid = result.cluster_uuid;
  if (!uuid.empty() && (uuid.size() != 36 || uuid.find_first_not_of("0123456789abcdef-") != npos)) {
    xml.fail(child(fabric, "clusteruuid"), quote(uuid) + " is not a UUID");
  }
  result.clique = number<std::uint32_t>(xml, fabric, "cliqueid").value_or(0);
  const auto status = normalised(text(fabric, "status"));
  result.is_complete = *is_completed && (status == "success" || status == "nvmlsuccess");
  result.is_healthy = is(child(fabric, "health"), "summary", "healthy");
  return result;
}

/// Why the driver would not let a job use this GPU, or nothing.
inline std::string fault_in(pugi::xml_node gpu) {
  const auto says = [&](std::string_view words) {
    return !gpu.find_node([&](pugi::xml_node each) { return contains(each.value(), words); })
                .empty();
  };
  if (says("GPU is lost")) return "it is lost";
  if (text(gpu, "productname") == "Unknown Error") return "it does not answer";
  const auto action = text(gpu, "gpurecoveryaction");
  const auto rows = child(gpu, "remappedrows");
  if (is(rows, "remappedrowfailure", "yes") == true) return "it has failed to remap a row";
  const bool needs_reset = says("requires reset") || contains(action, "Reset") ||
                           action == "Reboot" ||
                           is(child(gpu, "gpuresetstatus"), "resetrequired", "yes") == true ||
                           is(rows, "remappedrowpending", "yes") == true;
  return needs_reset ? "it needs a reset" : "";
}

inline void add_gpu(xml_file& xml, pugi::xml_node element, topology::host& host) {
  auto& gpu = host.gpus.emplace_back();
  gpu.pci.address = xml.address(element, "id");
  xml.declare(element, gpu.pci.address);
  gpu.model = text(element, "productname");
  gpu.uuid = text(element, "uuid");
  gpu.fault = fault_in(element);
  const auto mib = number<std::uint32_t>(xml, child(element, "fbmemoryusage"), "total", "MiB");
  if (mib) gpu.memory_bytes = std::uint64_t{*mib} << 20U;
  gpu.fabric = fabric_in(xml, child(element, "fabric"));
  gpu.has_c2c = is(element, "c2cmode", "enabled");
  const auto platform = child(element, "platforminfo");
  gpu.module = number<int>(xml, platform, "moduleid");
  if (!gpu.module) gpu.module = number<int>(xml, element, "gpumoduleid");
  if (!host.tray) host.tray = number<int>(xml, platform, "trayindex");
  if (!host.slot) host.slot = number<int>(xml, platform, "slotnumber");
}

inline fragment read(xml_file& xml) {
  topology::host host;
  for (const auto each : xml.root().children("gpu")) add_gpu(xml, each, host);
  const auto stated = number<std::size_t>(xml, xml.root(), "attachedgpus");
  if (host.gpus.empty()) xml.fail(xml.root(), "lists no GPU");
  if (stated > host.gpus.size()) {
    host.unknowns.push_back(
        fmt::format("nvidia-smi lists {} of its {} GPUs", host.gpus.size(), *stated));
  }
  std::set<std::string> domains;
  for (const auto& gpu : host.gpus) {
    if (gpu.fault.empty()) domains.insert(gpu.fabric ? gpu.fabric->domain() : "");
  }
  if (domains.size() == 1) host.where.nvlink_domain = *domains.begin();
  if (domains.size() > 1) host.unknowns.emplace_back("its GPUs are not all in one NVLink domain");
  return fragment_of_host(xml.name(), origin::smi, std::move(host));
}

}  // namespace stint::detail::files::smi_xml
