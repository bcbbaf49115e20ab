#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

// The two terms of model FLOPs utilisation (MFU): a model's FLOPs, and the hardware's peak.
namespace stint {

struct transformer {
  std::int64_t parameters = 0;  ///< All of them, without the position embeddings.
  std::int64_t layers = 0;
  std::int64_t width = 0;  ///< Heads times the width of a head.
  std::int64_t context = 0;
  /// For a mixture of experts: those of the `parameters` that are in routed experts,
  std::int64_t expert_parameters = 0;
  /// how many such experts a layer has, and how many of them a token goes to.
  std::int64_t experts = 1;
  std::int64_t experts_per_token = 1;
};

/// The FLOPs of a forward and a backward pass, as appendix B of the PaLM paper counts them, over
/// the parameters that a token meets. Recomputation is left out.
constexpr double flops_per_token(const transformer& model) {
  const auto real = [](std::int64_t count) { return static_cast<double>(count); };
  const double idle = 1 - real(model.experts_per_token) / real(model.experts);
  return 6 * (real(model.parameters) - idle * real(model.expert_parameters)) +
         12 * real(model.layers) * real(model.width) * real(model.context);
}

/// The type of a matrix product's operands. `bf16` also stands for FP16.
enum class precision : std::uint8_t { bf16, fp8, fp4 };

/// The published dense FLOP/s of a GPU, by the name that NVML or CUDA gives it. Nothing for another
/// model, or for a precision that it lacks.
constexpr std::optional<double> peak_flops(std::string_view gpu, precision type = precision::bf16) {
  struct model {
    std::string_view name;
    std::array<double, 3> tera;
  };
  // "GB200" contains "B200", so it comes first. PCIe and NVL cards have lower peaks.
  constexpr std::array models{model{"GB300", {2500, 5000, 15000}},
                              model{"GB200", {2500, 5000, 10000}},
                              model{"B200", {2250, 4500, 9000}},
                              model{"H200 NVL", {}},
                              model{"H200", {989, 1979}},
                              model{"H100 80GB HBM3", {989, 1979}},
                              model{"A100-", {312}},
                              model{"A100 ", {312}}};
  for (const auto& [name, tera] : models) {
    if (gpu.find(name) == std::string_view::npos) continue;
    const double peak = tera.at(static_cast<std::size_t>(type));
    return peak > 0 ? std::optional{peak * 1e12} : std::nullopt;
  }
  return std::nullopt;
}

/// A CPU's peak, as the best rate of your own GEMM. `multiply` takes row-major `n` by `n` matrices,
/// on the calling thread. It goes by processor time, since other ranks may be starting up on the
/// same core.
inline double measure_peak_flops(
    const std::function<void(float* a, float* b, float* c, std::size_t n)>& multiply) {
  constexpr std::size_t n = 512;
  std::vector<float> a(n * n, 1.0F);
  std::vector<float> c(n * n);
  const auto now = [] {
    timespec used{};
    ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
  };
  double best = 0;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const double start = now();
    multiply(a.data(), a.data(), c.data(), n);
    best = std::max(best, 2.0 * n * n * n / std::max(now() - start, 1e-6));
  }
  return best;
}

}  // namespace stint
