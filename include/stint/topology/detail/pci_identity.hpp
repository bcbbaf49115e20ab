#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

#include <stint/core/detail/text.hpp>
#include <stint/topology/cluster.hpp>

namespace stint::detail {

/// Tells GPUs, NICs and NVSwitches apart by their PCI ids. Zero stands for an unknown id.
struct pci_identity {
  unsigned kind = 0;  ///< Class and subclass.
  unsigned vendor = 0;
  unsigned device = 0;

  static constexpr unsigned nvidia = 0x10de;
  static constexpr unsigned mellanox = 0x15b3;
  static constexpr unsigned amazon = 0x1d0f;

  /// A server's display adapter has a class close to a GPU's.
  bool is_gpu() const { return kind == 0x0302 || (kind >> 8U == 0x03 && vendor == nvidia); }
  bool is_nic() const { return kind >> 8U == 0x02 || kind == 0x0c06; }
  bool is_nvswitch() const { return kind == 0x0680 && vendor == nvidia; }

  topology::link_layer layer(bool has_verbs) const {
    using enum topology::link_layer;
    if (vendor == amazon && device >> 4U == 0xefa) return efa;
    if (kind == 0x0207 || kind == 0x0c06) return infiniband;
    if (kind != 0x0200) return unknown;
    return has_verbs ? roce : ethernet;
  }
};

/// The PCI database has its own names for models, such as `GA100 [A100 SXM4 40GB]`.
inline bool is_from_pci_ids(std::string_view model) { return model.ends_with(']'); }

inline std::string spell_pci_address(unsigned domain, unsigned bus, unsigned device,
                                     unsigned function) {
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", domain, bus, device, function);
}

/// The graph's form of an address such as `00000008:0A:00.0`.
inline std::optional<std::string> pci_address_in(std::string_view text) {
  const auto domain = integer_in<std::uint32_t>(take_until(text, ':'), 16);
  const auto bus = integer_in<std::uint8_t>(take_until(text, ':'), 16);
  const auto device = integer_in<std::uint8_t>(take_until(text, '.'), 16);
  const auto function = integer_in<std::uint8_t>(text, 16);
  if (!domain || !bus || !device || !function) return std::nullopt;
  return spell_pci_address(*domain, *bus, *device, *function);
}

}  // namespace stint::detail
