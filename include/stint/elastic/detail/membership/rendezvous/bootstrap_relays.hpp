#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <vector>

#include <stint/elastic/detail/membership/control_tree.hpp>
#include <stint/elastic/detail/membership/job_shape.hpp>

namespace stint::detail {

/// A large job has no tree when it starts. So its first arrivals take the others' hellos, and
/// become their parents: each process then makes one handshake, and none has to make thousands.
class bootstrap_relays {
 public:
  explicit bootstrap_relays(const job_shape& shape)
      : fan_out_{static_cast<std::size_t>(shape.fan_out)}, wanted_{wanted_for(shape)} {}

  static std::size_t wanted_for(const job_shape& shape) {
    return static_cast<std::size_t>(
        std::clamp((shape.ranks - 2) / shape.fan_out, 0, shape.fan_out));
  }

  /// Whether a newcomer should go to the claimant while there are none. Enough do, and few more.
  static bool volunteers(process_id id, const job_shape& shape) {
    return id / 2 % static_cast<process_id>(shape.ranks) < 2 * wanted_for(shape) ||
           wanted_for(shape) == 0;
  }

  /// Empty until there are enough.
  std::vector<endpoint> all() const {
    return chosen_.size() == wanted_ ? chosen_ : std::vector<endpoint>{};
  }

  /// Whether that made them enough.
  bool note(const endpoint& newcomer, process_id through) {
    if (newcomer.id != through) {
      doorman_of_[newcomer.id] = through;
      return false;
    }
    if (chosen_.size() == wanted_ || index_of(through) < chosen_.size()) return false;
    chosen_.push_back(newcomer);
    return chosen_.size() == wanted_;
  }

  /// The nodes at which the newcomers' links so far would be those of the tree.
  node_map nodes() const {
    node_map linked;
    std::vector<std::size_t> wards(chosen_.size());
    for (const auto& [id, doorman] : doorman_of_) {
      const auto parent = index_of(doorman);
      if (parent == chosen_.size() || wards[parent] == fan_out_) continue;
      linked[id] = static_cast<int>((1 + parent) * fan_out_ + ++wards[parent]);
    }
    for (int node = 0; const auto& each : chosen_) linked[each.id] = ++node;
    return linked;
  }

 private:
  std::size_t index_of(process_id id) const {
    return static_cast<std::size_t>(std::ranges::find(chosen_, id, &endpoint::id) -
                                    chosen_.begin());
  }

  std::size_t fan_out_;
  std::size_t wanted_;
  std::vector<endpoint> chosen_;
  std::map<process_id, process_id> doorman_of_;
};

}  // namespace stint::detail
