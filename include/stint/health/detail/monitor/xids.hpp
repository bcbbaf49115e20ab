#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <stint/core/detail/text.hpp>
#include <stint/health/finding.hpp>
#include <stint/topology/detail/discovery/nvml_library.hpp>

namespace stint::detail {

/// An Xid, which is an error report of NVIDIA's driver, and the remedy that it calls for.
struct xid {
  int code = 0;
  std::string gpu{};   ///< Its PCI address, without the function.
  std::string text{};  ///< What follows the code. NVML's events have none.

  /// From `NVRM: Xid (PCI:0000:9b:00): 119, pid=2024380, ...`, whatever comes before it.
  static std::optional<xid> in_line(std::string_view line) {
    constexpr std::string_view opening = "NVRM: Xid (";
    const auto start = line.find(opening);
    const auto close = line.find("): ", start);
    if (close == std::string_view::npos) return std::nullopt;
    auto address = line.substr(start + opening.size(), close - start - opening.size());
    if (address.starts_with("PCI:")) address.remove_prefix(4);
    xid found{0, std::string{address.substr(0, address.find_first_of(" ."))}};
    const auto* end = line.data() + line.size();
    const auto [rest, problem] = std::from_chars(line.data() + close + 3, end, found.code);
    if (problem != std::errc{}) return std::nullopt;
    found.text.assign(rest, end);
    found.text.erase(0, found.text.find_first_not_of(", "));
    return found;
  }

  /// The GPU that a line of the driver's is about, as in `NVRM: The NVIDIA GPU 0000:9b:00.0`.
  static std::optional<std::string> gpu_in(std::string_view line) {
    for (const std::string_view opening : {"NVRM: The NVIDIA GPU ", "NVRM: GPU "}) {
      const auto start = line.find(opening);
      if (start == std::string_view::npos) continue;
      line.remove_prefix(start + opening.size());
      const std::string address{line.substr(0, line.find_first_of(" ."))};
      const auto colons = std::ranges::count(address, ':');
      if (colons > 0) return colons == 1 ? "0000:" + address : address;
    }
    return std::nullopt;
  }

  /// The remedy and its reason, after NVIDIA's catalog of Xids.
  std::pair<remedy, const char*> classify() const {
    using enum remedy;
    if (code == 154) return classify_recovery();
    if (code == 79) return {evict, "reboot the node"};
    if (code == 151) return {evict, "restart the virtual machine"};
    if (is_one_of({54, 74})) return {evict, "inspect the hardware"};
    // NVML's events do not say which are fatal, but then the recovery action does.
    const bool is_fatal_link = is_one_of({144, 145, 146, 149}) && contains(text, " Fatal ");
    if (is_fatal_link ||
        is_one_of({46, 48, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 150, 155, 156, 158})) {
      return {evict, "reset the GPU"};
    }
    if (is_one_of({8, 11, 13, 25, 31, 32, 60, 80, 88, 89, 94, 139}) ||
        is_within({{39, 41}, {68, 72}, {75, 77}, {82, 86}, {96, 105}, {126, 135}})) {
      return {restart, "restart the application"};
    }
    return {ignore, code == 45 ? "it follows another Xid" : "no immediate action"};
  }

  finding as_finding(int times) const {
    const auto [advice, action] = classify();
    return {"xid",
            fmt::format("Xid {} x{} on {} ({}){}{:.160}", code, times, gpu, action,
                        text.empty() ? "" : ": ", text),
            advice};
  }

 private:
  bool is_one_of(std::initializer_list<int> codes) const {
    return std::ranges::count(codes, code) > 0;
  }

  bool is_within(std::initializer_list<std::pair<int, int>> ranges) const {
    return std::ranges::any_of(
        ranges, [&](auto each) { return each.first <= code && code <= each.second; });
  }

  /// The driver says what recovery it now needs: "changed from 0x0 (None) to 0x2 (...)". Without
  /// that text, `gpu_sensor` asks NVML.
  std::pair<remedy, const char*> classify_recovery() const {
    constexpr std::string_view before_action = " to 0x";
    const auto start = text.find(before_action);
    if (start == std::string::npos) return {remedy::ignore, "the recovery action has changed"};
    const auto number = leading_integer<unsigned>(text.substr(start + before_action.size()), 16);
    if (number == 0) return {remedy::ignore, "no recovery is needed any more"};
    if (needs_reset(nvml::recovery_action{number}))
      return {remedy::evict, "the driver asks for a recovery"};
    return {remedy::ignore, "the fabric is recovering"};
  }
};

}  // namespace stint::detail
