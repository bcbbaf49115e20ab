#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <pugixml.hpp>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include <stint/core/detail/text.hpp>
#include <stint/topology/detail/files/source.hpp>
#include <stint/topology/detail/pci_identity.hpp>

// What the XML formats share: the parsed file, and its numbers, PCI addresses and masks.
namespace stint::detail::files {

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

inline std::string_view text_at(pugi::xml_node at, const char* key) {
  return at.attribute(key).value();
}

inline constexpr std::size_t max_xml_mebibytes = 64;
inline constexpr std::size_t max_devices_of_a_host = 4096;

/// A parsed XML file that describes one host. Its accessors report a bad value with its line.
class xml_file {
 public:
  explicit xml_file(const source& in) : in_{&in} {
    limit_size(in.name(), in.text().size(), max_xml_mebibytes, "XML");
    const auto result = document_.load_buffer(in.text().data(), in.text().size(),
                                              pugi::parse_default, pugi::encoding_utf8);
    if (!result) {
      const auto offset = static_cast<std::size_t>(result.offset);
      const bool at_end =
          !contains(trimmed(in.text().substr(std::min(offset, in.text().size()))), "\n");
      in.fail_at(offset, fmt::format("is not well-formed XML: {}{}", lowered(result.description()),
                                     at_end ? "; is it cut short?" : ""));
    }
    if (const auto second = root().next_sibling()) {
      fail(second, "a second document starts here; give each its own file");
    }
    limit_depth(root(), 1);
  }

  const std::string& name() const { return in_->name(); }
  pugi::xml_node root() const { return document_.document_element(); }

  [[noreturn]] void fail(pugi::xml_node at, const std::string& cause) const {
    in_->fail_at(static_cast<std::size_t>(std::max<std::ptrdiff_t>(at.offset_debug(), 0)), cause);
  }

  /// Nothing for empty text.
  template <class Integer>
  std::optional<Integer> number(pugi::xml_node at, const char* what, std::string_view text,
                                int base = 10) const {
    const auto value = integer_in<Integer>(trimmed(text), base);
    if (value || text.empty()) return value;
    fail(at, fmt::format("{} is {}, not a whole number in its range", what, quote(text)));
  }

  template <class Integer>
  std::optional<Integer> attribute(pugi::xml_node at, const char* key, int base = 10) const {
    return number<Integer>(at, key, at.attribute(key).value(), base);
  }

  std::vector<int> bits(pugi::xml_node at, const char* key) const {
    return required(bits_in(text_at(at, key)), at, key, "a hexadecimal mask of at most 65536 bits");
  }

  std::string address(pugi::xml_node at, const char* key) const {
    return required(pci_address_in(trimmed(text_at(at, key))), at, key,
                    "a PCI address such as 0000:3b:00.0");
  }

  /// Registers a device, port or NUMA node, and refuses one that is listed twice or is too many.
  void declare(pugi::xml_node at, const std::string& what) {
    if (!declared_.insert(what).second) fail(at, what + " is listed twice");
    if (declared_.size() <= max_devices_of_a_host) return;
    fail(at, fmt::format("the host has more than the limit of {} devices", max_devices_of_a_host));
  }

 private:
  template <class T>
  T required(std::optional<T> value, pugi::xml_node at, const char* key, const char* kind) const {
    if (!value) fail(at, fmt::format("{} is {}, not {}", key, quote(text_at(at, key)), kind));
    return *std::move(value);
  }

  void limit_depth(pugi::xml_node element, int depth) const {
    if (element.type() != pugi::node_element) return;
    if (depth > max_nesting) fail(element, too_deep);
    for (const auto child : element) limit_depth(child, depth + 1);
  }

  const source* in_;
  pugi::xml_document document_;
  std::unordered_set<std::string> declared_;
};

}  // namespace stint::detail::files
