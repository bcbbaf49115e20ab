#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/hash.hpp>
#include <stint/elastic/detail/builtin_component.hpp>

namespace stint::detail {

/// Finds a program that makes a tensor look corrupted, from the steps that the run repeats after
/// its rollback. Such a program usually does so to the same tensor again, and a flipped bit does
/// not. The mismatch is kept in the run's markers, since the rollback may replace the processes.
class replay {
 public:
  /// Each check has its own `prefix` for the markers.
  replay(job_context& job, std::string prefix) : job_{&job}, prefix_{std::move(prefix)} {}

  void begin_generation(const std::vector<std::string>& markers) {
    open_.clear();
    for (const auto& rest : run_markers::with_prefix(markers, prefix_)) {
      mismatch found;
      if ((std::istringstream{rest} >> found.step).ignore() >> found.tensor) open_.push_back(found);
    }
  }

  /// Whether the check has failed after that step, and so has to be made there again.
  bool repeats(std::int64_t step) const {
    return std::ranges::count(open_, step, &mismatch::step) > 0;
  }

  /// Whether one of these tensors is what the run has been rolled back for.
  bool has_recurred(const std::vector<std::string>& names) const {
    return std::ranges::any_of(open_, [&](const mismatch& each) {
      return std::ranges::count(names, each.tensor, hash_of_name) > 0;
    });
  }

  /// For a mismatch that has not recurred.
  void note_mismatch(const generation_state& gen, std::int64_t step,
                     const std::string& tensor) const {
    if (gen.view.is_coordinator())
      ignoring_store_failure([&] { job_->markers.add(marker_of({step, hash_of_name(tensor)})); });
  }

  /// The check has passed after that step. Gives whether that ends the replay.
  bool note_agreement(const generation_state& gen, std::int64_t step) {
    const auto passed = std::erase_if(open_, [&](const mismatch& each) {
      if (each.step <= step && gen.view.is_coordinator())
        ignoring_store_failure([&] { job_->markers.remove(marker_of(each)); });
      return each.step <= step;
    });
    return passed > 0 && open_.empty();
  }

 private:
  struct mismatch {
    std::int64_t step = 0;
    std::uint64_t tensor = 0;  ///< The hash of its name, which may be too long for a marker's.
  };

  static std::uint64_t hash_of_name(const std::string& name) { return hash_of(bytes_of(name)); }

  std::string marker_of(const mismatch& found) const {
    return fmt::format("{}{}-{}", prefix_, found.step, found.tensor);
  }

  job_context* job_;
  std::string prefix_;
  std::vector<mismatch> open_;  ///< Those that the run has not got past.
};

}  // namespace stint::detail
