#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/files/text.hpp>

namespace stint::detail::files {

/// What a PCI function is. Zero stands for what a file leaves out.
struct pci_identity {
  unsigned kind = 0;  ///< Class and subclass.
  unsigned vendor = 0;
  unsigned device = 0;

  static constexpr unsigned nvidia = 0x10de;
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

/// The graph's form of an address such as `00000008:0A:00.0`.
inline std::optional<std::string> pci_address_in(std::string_view text) {
  const auto domain = integer_in<std::uint32_t>(take_until(text, ':'), 16);
  const auto bus = integer_in<std::uint8_t>(take_until(text, ':'), 16);
  const auto device = integer_in<std::uint8_t>(take_until(text, '.'), 16);
  const auto function = integer_in<std::uint8_t>(text, 16);
  if (!domain || !bus || !device || !function) return std::nullopt;
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", *domain, *bus, *device, *function);
}

/// The set bits of a mask such as `0xff,,0x3`: 32 to a word, the highest word first.
inline std::optional<std::vector<int>> bits_in(std::string_view mask) {
  constexpr int max_words = 2048;
  auto word = std::ranges::count(mask, ',');
  if (word >= max_words) return std::nullopt;
  std::vector<int> bits;
  for (; word >= 0; --word) {
    const auto text = take_until(mask, ',');
    // hwloc's way of writing that all higher bits are set says nothing of the machine.
    const auto value = text.empty() || text == "0xf...f" ? 0 : integer_in<std::uint32_t>(text, 16);
    if (!value) return std::nullopt;
    for (unsigned bit = 32; bit-- > 0;) {
      if ((*value >> bit & 1U) != 0) bits.push_back(static_cast<int>(32 * word + bit));
    }
  }
  std::ranges::reverse(bits);
  return bits;
}

}  // namespace stint::detail::files
