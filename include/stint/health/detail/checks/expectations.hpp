#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <optional>
#include <string>

#include <stint/core/detail/text.hpp>
#include <stint/core/error.hpp>
#include <stint/core/half.hpp>
#include <stint/health/check_result.hpp>
#include <stint/health/finding.hpp>

namespace stint::detail {

inline check_status status_of(const finding& found) {
  return found.advice == remedy::evict ? check_status::fail : check_status::warn;
}

inline constexpr const char* no_subnet_manager = "the subnet manager has not set the ports up";

/// Whether a failed check is of a service that the hosts share, and so says nothing of this node.
inline bool is_of_shared_service(const std::string& check, const std::string& detail) {
  return check == "storage" || check == "partition_keys" || contains(detail, no_subnet_manager);
}

/// The minimums that the user gives in `check_options::expect`. A rate or a count fails only
/// against one of these, since only the user knows which ports are cabled and which GPUs are
/// granted.
class expectations {
 public:
  explicit expectations(const std::string& text) {
    for (const auto& item : separated_by(',', text)) {
      if (item.empty()) continue;
      const auto pair = separated_by('=', item);
      if (std::ranges::count(names, pair[0], &figure::name) == 0) {
        std::string known;
        for (const auto& each : names)
          known += (known.empty() ? "" : ", ") + std::string{each.name};
        throw config_error{
            fmt::format("nothing is known of '{}'; one can expect {}", pair[0], known)};
      }
      const auto value = pair.size() == 2 ? number_in(pair[1]) : std::nullopt;
      if (!value) throw config_error{"the expectation '" + item + "' does not read NAME=NUMBER"};
      least_[pair[0]] = *value;
    }
  }

  std::optional<double> of(const std::string& name) const {
    const auto found = least_.find(name);
    return found != least_.end() ? std::optional{found->second} : std::nullopt;
  }

  bool depend_on(const std::string& check) const {
    return std::ranges::any_of(
        names, [&](const figure& each) { return check == each.check && of(each.name); });
  }

  /// Notes `text` as a pass, or as a failure if `value` is too little.
  void note_measured(check_result& result, const std::string& name, double value,
                     const std::string& text) const {
    if (value >= of(name).value_or(0)) return result.note(check_status::pass, text);
    result.note(check_status::fail,
                fmt::format("{}, but {}={:g} is expected", text, name, *of(name)));
  }

 private:
  struct figure {
    const char* name;
    const char* check;
  };

  static constexpr std::array<figure, 12> names{{{"gpus", "gpu_state"},
                                                 {"nvlinks", "nvlink"},
                                                 {"ports", "rdma_ports"},
                                                 {"roce_ports", "rdma_ports"},
                                                 {"port_gbit", "rdma_ports"},
                                                 {"pkey", "partition_keys"},
                                                 {"cpu_gflops", "cpu_gemm"},
                                                 {"gpu_tflops", "gpu_gemm"},
                                                 {"memory_gbyte", "host_memory"},
                                                 {"hbm_gbyte", "gpu_bandwidth"},
                                                 {"copy_gbyte", "gpu_bandwidth"},
                                                 {"storage_mbyte", "storage"}}};

  static std::optional<double> number_in(const std::string& text) {
    const auto* end = text.data() + text.size();
    double value = 0;
    const auto parsed = text.starts_with("0x")
                            ? std::from_chars(text.data() + 2, end, value, std::chars_format::hex)
                            : std::from_chars(text.data(), end, value);
    const bool is_whole = parsed.ec == std::errc{} && parsed.ptr == end;
    return is_whole && is_finite(static_cast<float>(value)) && value >= 0 ? std::optional{value}
                                                                          : std::nullopt;
  }

  std::map<std::string, double> least_;
};

}  // namespace stint::detail
