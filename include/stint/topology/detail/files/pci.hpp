#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <stint/topology/detail/files/text.hpp>
#include <stint/topology/detail/pci_identity.hpp>

namespace stint::detail::files {

/// The PCI database has its own names for models, such as `GA100 [A100 SXM4 40GB]`.
inline bool is_from_pci_ids(std::string_view model) { return model.ends_with(']'); }

/// The graph's form of an address such as `00000008:0A:00.0`.
inline std::optional<std::string> pci_address_in(std::string_view text) {
  const auto domain = integer_in<std::uint32_t>(take_until(text, ':'), 16);
  const auto bus = integer_in<std::uint8_t>(take_until(text, ':'), 16);
  const auto device = integer_in<std::uint8_t>(take_until(text, '.'), 16);
  const auto function = integer_in<std::uint8_t>(text, 16);
  if (!domain || !bus || !device || !function) return std::nullopt;
  return spell_pci_address(*domain, *bus, *device, *function);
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
