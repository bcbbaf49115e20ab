#pragma once

#include <map>
#include <string>
#include <vector>

#include "support.hpp"

namespace test {

/// What the parallel components use of a generation, on ranks that are threads and have no job.
template <class Communicator>
class plain_generation {
 public:
  plain_generation(Communicator all, const std::vector<stint::axis>& axes,
                   const std::vector<std::vector<stint::axis>>& overlays = {})
      : world_{std::move(all)}, mesh_{world_.rank(), world_.size(), axes, overlays} {
    for (const auto& each : mesh_.axes()) {
      groups_.try_emplace(each.name, world_.split(mesh_.across_others({each.name}).index,
                                                  mesh_.along(each.name).index));
    }
  }

  const stint::mesh& mesh() const { return mesh_; }
  Communicator& world() { return world_; }
  Communicator& group(const std::string& axis) { return groups_.at(axis); }
  std::int64_t number() const { return number_; }

  void restore(stint::state& whole) {
    state_ = &stint::detail::state_access::of(whole);
    state_->confirm(state_->at, number_);
  }
  void end_step() { state_->confirm({number_, state_->at.step + 1}, number_); }
  void regroup() { ++number_; }

 private:
  Communicator world_;
  stint::mesh mesh_;
  std::map<std::string, Communicator> groups_;
  std::int64_t number_ = 1;
  stint::detail::state_contents* state_ = nullptr;
};

inline void on_mesh(int ranks, const std::vector<stint::axis>& axes,
                    const std::function<void(plain_generation<stint::host>&)>& body,
                    const std::vector<std::vector<stint::axis>>& overlays = {}) {
  const scratch_dir dir;
  on_ranks(ranks, [&](int rank) {
    plain_generation gen{stint::host{stint::bootstrap_through(dir.store(), rank, ranks)}, axes,
                         overlays};
    body(gen);
  });
}

}  // namespace test
