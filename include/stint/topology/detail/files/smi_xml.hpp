#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/detail/files/xml.hpp>

namespace stint::detail::files {

/// Reads the output of `nvidia-smi -q -x`.
class smi_reader {
 public:
  static fragment read(xml_file& xml) {
    smi_reader reader{xml};
    for (const auto each : xml.root().children("gpu")) reader.add_gpu(each);
    auto& host = reader.host_;
    const auto stated = reader.number<std::size_t>(xml.root(), "attachedgpus");
    if (host.gpus.empty()) xml.fail(xml.root(), "lists no GPU");
    if (stated > host.gpus.size()) {
      host.unknowns.push_back(
          fmt::format("nvidia-smi lists {} of its {} GPUs", host.gpus.size(), *stated));
    }
    reader.set_domain();
    return fragment_of_host(xml.name(), origin::smi, std::move(host));
  }

 private:
  explicit smi_reader(xml_file& xml) : xml_{&xml} {}

  /// Drivers differ in how they spell a name, so `key` is its letters in lower case.
  static pugi::xml_node child(pugi::xml_node parent, std::string_view key) {
    return parent.find_child([&](pugi::xml_node each) { return normalised(each.name()) == key; });
  }

  /// Empty for each way in which nvidia-smi says that it does not know.
  static std::string_view text(pugi::xml_node parent, std::string_view key) {
    const auto value = trimmed(child(parent, key).child_value());
    for (const char* placeholder : {"N/A", "Not Supported", "Unknown", "Insufficient Permissions",
                                    "GPU is lost", "requires reset", "deprecated"}) {
      if (contains(value, placeholder)) return {};
    }
    return value;
  }

  static std::optional<bool> is(pugi::xml_node parent, const char* key, std::string_view wanted) {
    const auto value = text(parent, key);
    return value.empty() ? std::nullopt : std::optional{lowered(value) == wanted};
  }

  template <class Integer>
  std::optional<Integer> number(pugi::xml_node parent, const char* key,
                                std::string_view unit = {}) const {
    auto value = text(parent, key);
    if (value.ends_with(unit)) value.remove_suffix(unit.size());
    return xml_->number<Integer>(child(parent, key), child(parent, key).name(), value);
  }

  std::optional<topology::nvlink_fabric> fabric_in(pugi::xml_node fabric) const {
    const auto is_completed = is(fabric, "state", "completed");
    if (!is_completed) return std::nullopt;
    topology::nvlink_fabric result{lowered(text(fabric, "clusteruuid"))};
    const auto& uuid = result.cluster_uuid;
    if (!uuid.empty() &&
        (uuid.size() != 36 || uuid.find_first_not_of("0123456789abcdef-") != npos)) {
      xml_->fail(child(fabric, "clusteruuid"), quote(uuid) + " is not a UUID");
    }
    result.clique = number<std::uint32_t>(fabric, "cliqueid").value_or(0);
    const auto status = normalised(text(fabric, "status"));
    result.is_complete = *is_completed && (status == "success" || status == "nvmlsuccess");
    result.is_healthy = is(child(fabric, "health"), "summary", "healthy");
    return result;
  }

  void add_gpu(pugi::xml_node element) {
    auto& gpu = host_.gpus.emplace_back();
    gpu.pci.address = xml_->address(element, "id");
    xml_->declare(element, gpu.pci.address);
    gpu.model = text(element, "productname");
    gpu.uuid = text(element, "uuid");
    if (const auto mib = number<std::uint32_t>(child(element, "fbmemoryusage"), "total", "MiB")) {
      gpu.memory_bytes = std::uint64_t{*mib} << 20U;
    }
    gpu.fabric = fabric_in(child(element, "fabric"));
    gpu.has_c2c = is(element, "c2cmode", "enabled");
    const auto platform = child(element, "platforminfo");
    gpu.module = number<int>(platform, "moduleid");
    if (!gpu.module) gpu.module = number<int>(element, "gpumoduleid");
    if (!host_.tray) host_.tray = number<int>(platform, "trayindex");
    if (!host_.slot) host_.slot = number<int>(platform, "slotnumber");
  }

  void set_domain() {
    const auto domain_of = [](const topology::gpu& gpu) {
      return gpu.fabric ? gpu.fabric->domain() : "";
    };
    const auto first = domain_of(host_.gpus.front());
    if (std::ranges::all_of(host_.gpus, [&](const auto& gpu) { return domain_of(gpu) == first; })) {
      host_.where.nvlink_domain = first;
    } else {
      host_.unknowns.emplace_back("its GPUs are not all in one NVLink domain");
    }
  }

  xml_file* xml_;
  topology::host host_;
};

}  // namespace stint::detail::files
