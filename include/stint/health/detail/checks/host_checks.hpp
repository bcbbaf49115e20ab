#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/health/detail/checks/expectations.hpp>
#include <stint/health/detail/checks/known_product.hpp>
#include <stint/store/store.hpp>

// The active checks of a host's processor, memory and storage, for `check_host`.
namespace stint::detail {

/// The rate is of plain loops on one core, so it serves to compare hosts and is no peak.
inline void check_cpu_gemm(check_result& result, bool is_full, const expectations& wanted) {
  const std::size_t n = is_full ? 256 : 64;
  const known_product problem{n};
  std::vector<float> a(n * n);
  std::vector<float> b(n * n);
  std::vector<float> c(n * n);
  problem.fill(0, std::span{a});
  problem.fill(1, std::span{b});
  std::optional<std::string> fault;
  const double time = best_of(3, [&] {
    std::ranges::fill(c, 0.0F);
    for (std::size_t i = 0; i < n * n; ++i) {
      const float factor = a[i];
      const float* from = &b[i % n * n];
      float* into = &c[i / n * n];
      for (std::size_t j = 0; j < n; ++j) into[j] += factor * from[j];
    }
    if (!fault) fault = problem.fault_in(c);
  });
  if (fault) return result.note(check_status::fail, *fault);
  const double rate = problem.flops() / time / 1e9;
  wanted.note_measured(result, "cpu_gflops", rate, fmt::format("right at {:.3g} GFLOP/s", rate));
}

inline void check_host_memory(check_result& result, bool is_full, const expectations& wanted) {
  const std::size_t bytes = is_full ? 128 << 20 : 2 << 20;
  const auto pages = map_huge_pages(2 * bytes);
  fill_pattern({pages.get(), bytes});
  const double time = best_of(3, [&] { std::memcpy(pages.get() + bytes, pages.get(), bytes); });
  fill_pattern({pages.get(), bytes});
  if (std::memcmp(pages.get(), pages.get() + bytes, bytes) != 0) {
    return result.note(check_status::fail, "a copy differs from its source");
  }
  const double rate = double(bytes) / time / 1e9;
  wanted.note_measured(result, "memory_gbyte", rate,
                       fmt::format("one core copies {} MiB at {:.3g} GB/s", bytes >> 20U, rate));
}

inline void check_storage(check_result& result, const std::optional<any_store>& storage,
                          const expectations& wanted) {
  if (!storage) return result.note(check_status::skipped, "no store was named");
  std::vector<std::byte> written(16 << 20);
  std::vector<std::byte> read(written.size());
  fill_pattern(written);
  const auto key = "probe-" + random_token();
  const double writing = best_of(1, [&] { storage->create(key, written); });
  const double reading = best_of(1, [&] { storage->read(key, 0, read); });
  storage->remove(key);
  if (read != written) {
    return result.note(check_status::fail, storage->locate(key) + " came back changed");
  }
  const double megabytes = double(written.size()) / 1e6;
  wanted.note_measured(
      result, "storage_mbyte", megabytes / writing,
      fmt::format("{} writes {:.0f} MB/s durably, and reads it back at {:.0f} MB/s",
                  storage->locate(""), megabytes / writing, megabytes / reading));
}

}  // namespace stint::detail
