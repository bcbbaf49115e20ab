#pragma once

#include <cstddef>

#include <stint/comm/communicator.hpp>
#include <stint/core/mesh.hpp>

#include "parts.hpp"

namespace gpt {

/// How ZeRO divides the flat arrays among the data ranks: each owns the same number of whole
/// granules, and the last also owns what is left. Without `among`, every rank owns everything.
class partition {
 public:
  static constexpr std::size_t granule = 1024;

  explicit partition(std::size_t total, stint::position among = {})
      : index_{static_cast<std::size_t>(among.index)},
        ranks_{static_cast<std::size_t>(among.count)},
        share_{total / granule / ranks_ * granule},
        rest_{total - share_ * ranks_} {}

  stretch mine() const { return {index_ * share_, share_ + (index_ + 1 == ranks_ ? rest_ : 0)}; }
  bool is_divided() const { return ranks_ > 1; }

  /// Afterwards each element's owner has its sum over the `group`.
  template <stint::communicator Group>
  void reduce(stint::view all, Group& group, stint::stream_of<Group>& on) const {
    if (!is_divided()) return group.all_reduce(all, on);
    if (share_ > 0) group.reduce_scatter(shares_of(all), my_share_of(all), on);
    if (rest_ > 0) group.all_reduce(rest_of(all), on);
  }

  /// Afterwards every rank has each element as its owner had it.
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

}  // namespace gpt
