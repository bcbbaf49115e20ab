#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

#include <stint/elastic/detail/builtin_component.hpp>

namespace stint::detail {

/// Remembers, in the run's markers, how its cross-checks have turned out.
class cross_check_history {
 public:
  explicit cross_check_history(job_context& job) : job_{&job} {}

  void begin_generation(const std::vector<std::string>& markers) {
    failed_steps_ = run_markers::with_prefix(markers, failed);
    for (const auto& size : run_markers::with_prefix(markers, agreed))
      largest_world_ = std::max(largest_world_, std::strtol(size.c_str(), nullptr, 10));
  }

  /// Whether a cross-check has passed in a world that had this rank.
  bool has_agreed(int rank) const { return rank < largest_world_; }

  void note_agreement(const generation_state& gen) {
    if (gen.view.size <= largest_world_) return;
    largest_world_ = gen.view.size;
    add(gen, agreed + std::to_string(largest_world_));
  }

  /// Gives whether that step's cross-check has failed before.
  bool note_failure(const generation_state& gen, std::int64_t step) const {
    add(gen, failed + std::to_string(step));
    return std::ranges::count(failed_steps_, std::to_string(step)) > 0;
  }

 private:
  static constexpr const char* agreed = "cross-check-agreed-";
  static constexpr const char* failed = "cross-check-failed-";

  void add(const generation_state& gen, const std::string& marker) const {
    if (gen.view.is_coordinator()) ignoring_store_failure([&] { job_->markers.add(marker); });
  }

  job_context* job_;
  long largest_world_ = 0;
  std::vector<std::string> failed_steps_;
};

}  // namespace stint::detail
