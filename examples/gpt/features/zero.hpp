#pragma once

#include <stint/comm/communicator.hpp>

#include "gpt/model/optimizer.hpp"

// --zero: each data rank keeps the master weights and the moments of one range of the model only.
// It gets that range's summed gradient, updates the range, and sends the new weights to the others.
namespace gpt {

/// Which elements each data rank owns: the same number of whole granules, and the last rank also
/// what is left. Without `among`, as without ZeRO, every rank owns everything.
class partition {
 public:
  explicit partition(std::size_t total, stint::position among = {})
      : index_{static_cast<std::size_t>(among.index)},
        ranks_{static_cast<std::size_t>(among.count)},
        share_{total / granule / ranks_ * granule},
        rest_{total - share_ * ranks_} {}

  range mine() const { return {index_ * share_, share_ + (index_ + 1 == ranks_ ? rest_ : 0)}; }
  bool is_divided() const { return ranks_ > 1; }

  /// Sums `all` over the `group`. Only an element's owner is sure to get its sum.
  template <stint::communicator Group>
  void reduce(stint::view all, Group& group, stint::stream_of<Group>& on) const {
    if (!is_divided()) return group.all_reduce(all, on);
    if (share_ > 0) group.reduce_scatter(shares_of(all), my_share_of(all), on);
    if (rest_ > 0) group.all_reduce(rest_of(all), on);
  }

  /// Copies each element of `all` from its owner to every other rank.
  template <stint::communicator Group>
  void gather(stint::view all, Group& group, stint::stream_of<Group>& on) const {
    if (!is_divided()) return;
    if (share_ > 0) group.all_gather(my_share_of(all), shares_of(all), on);
    if (rest_ > 0) group.broadcast(rest_of(all), group.size() - 1, on);
  }

 private:
  stint::view shares_of(stint::view all) const { return all.slice(0, share_ * ranks_); }
  stint::view my_share_of(stint::view all) const { return all.slice(index_ * share_, share_); }
  stint::view rest_of(stint::view all) const { return all.slice(share_ * ranks_, rest_); }

  std::size_t index_;
  std::size_t ranks_;
  std::size_t share_;
  std::size_t rest_;
};

/// Fills every rank's model from the owners' master weights. The model's weights are a copy that
/// is not in stint's state, so a gather that a fault cuts short spoils nothing.
template <class Engine>
void gather_weights(typename Engine::communicator& data_group, const partition& shares,
                    adamw<Engine>& optimizer, model<Engine>& target) {
  optimizer.publish_weights();
  shares.gather(target.values(), data_group, target.stream());
  target.refresh_operands();
}

}  // namespace gpt
