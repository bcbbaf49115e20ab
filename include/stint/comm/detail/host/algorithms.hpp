#pragma once

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include <stint/comm/detail/decomposition.hpp>
#include <stint/comm/detail/host/rank_tree.hpp>
#include <stint/comm/detail/host/schedule.hpp>
#include <stint/core/mesh.hpp>

namespace stint::detail {

/// The host backend's collective algorithms, which turn each call into schedules for this rank. The
/// order of every sum depends only on the layout and the element count, never on timing, and all
/// ranks end with the same bits.
class host_algorithms {
 public:
  using runner = std::function<void(const schedule&)>;

  host_algorithms(rank_tree tree, bool keeps_to_ring, runner run)
      : tree_{std::move(tree)},
        rank_{tree_.rank()},
        size_{static_cast<int>(tree_.ring().size())},
        place_{place_among(tree_.ring())},
        keeps_to_ring_{keeps_to_ring},
        run_{std::move(run)},
        is_connected_(tree_.ring().size()) {}

  void perform(const operation& request) {
    schedule plan{signature::of(request)};
    if (request.has_transfers()) return transfer(request, plan);
    if (size_ == 1) return copy_elements(request.in, request.out);
    if (request.kind <= call_kind::reduce_scatter) {
      plan.kernel = {request.in.type(), request.op};
    }
    switch (request.kind) {
      case call_kind::all_reduce:
        return all_reduce(request.out, plan);
      case call_kind::reduce_scatter:
        return reduce_scatter(request, plan);
      case call_kind::all_gather:
        return all_gather(request, plan);
      case call_kind::broadcast:
        return broadcast(request.out, request.from, plan);
      default:
        return barrier(plan);
    }
  }

 private:
  /// Small enough that a segment is still in the cache when it is forwarded.
  static constexpr std::size_t segment_bytes = std::size_t{256} << 10U;
  /// Up to here, one hop to every rank beats the ring's 2(n - 1) hops.
  static constexpr std::size_t direct_bytes = std::size_t{16} << 10U;
  static constexpr std::size_t direct_ranks = rank_tree::most_parts;

  template <class Byte>
  static std::span<Byte> span_of(basic_view<Byte> data) {
    return {data.data(), data.bytes()};
  }

  template <class View>
  View share(View whole, int index) const {
    const auto [begin, end] =
        position{index, size_}.share_of(static_cast<std::int64_t>(whole.count()));
    return whole.slice(static_cast<std::size_t>(begin), static_cast<std::size_t>(end - begin));
  }

  /// Cuts a call's whole buffer for `slice_of`, and gives the count of the longest slice.
  std::size_t cut(const_view whole, const std::vector<std::size_t>& counts) {
    std::size_t longest = 0;
    edges_.assign(1, 0);
    for (std::size_t rank = 0; rank < ranks(); ++rank) {
      const auto count = counts.empty() ? whole.count() / ranks() : counts[rank];
      edges_.push_back(edges_.back() + count);
      longest = std::max(longest, count);
    }
    return longest;
  }

  template <class View>
  View slice_of(View whole, int rank) const {
    const auto index = static_cast<std::size_t>(rank);
    return whole.slice(edges_[index], edges_[index + 1] - edges_[index]);
  }

  std::size_t ranks() const { return static_cast<std::size_t>(size_); }

  int place_among(const std::vector<int>& members) const {
    return static_cast<int>(std::ranges::find(members, rank_) - members.begin());
  }

  /// The rank that many places further along the ring.
  int neighbour(int places) const {
    return tree_.ring()[static_cast<std::size_t>(((place_ + places) % size_ + size_) % size_)];
  }

  view scratch(std::size_t count, dtype type) {
    scratch_.resize(std::max(scratch_.size(), count * size_of(type)));
    return {scratch_.data(), count, type};
  }

  void all_reduce(view data, schedule& plan) {
    if (data.count() == 0) return;
    if (keeps_to_ring_ && tree_.spans_hosts()) return reduce_around_ring(data, plan);
    if (tree_.has_tiers()) return reduce_over_tree(data, plan);
    if (data.bytes() <= direct_bytes && ranks() <= direct_ranks) {
      return reduce_directly(data, tree_.ring(), plan);
    }
    // Among equally distant hosts the ring moves no more bytes, and long segments hide its hops.
    if (tree_.spans_hosts() && data.bytes() < ranks() * direct_bytes) {
      return reduce_over_tree(data, plan);
    }
    reduce_around_ring(data, plan);
  }

  void reduce_around_ring(view data, schedule& plan) {
    const auto slice_count = ranks() * segment_bytes / size_of(data.type());
    for (std::size_t first = 0; first < data.count(); first += slice_count) {
      const auto slice = data.slice(first, std::min(slice_count, data.count() - first));
      plan.sends.push_back({neighbour(1), span_of(share(slice, rank_))});
      for (int hop = 1; hop <= 2 * (size_ - 1); ++hop) {
        if (hop > 1) plan.forward_last_receive(neighbour(1));
        plan.sends.back().is_result = hop >= size_;
        const auto segment = span_of(share(slice, neighbour(-hop)));
        plan.receives.push_back({neighbour(-1), segment, hop < size_ ? segment.data() : nullptr});
      }
    }
    run_(plan);
  }

  /// Each of the `members` sends to all the others, and adds in their order.
  void reduce_directly(view data, const std::vector<int>& members, schedule& plan) {
    const auto count = members.size();
    const auto mine = static_cast<std::size_t>(place_among(members));
    const auto all = scratch(data.count() * count, data.type());
    const auto term = [&](std::size_t i) { return all.slice(i * data.count(), data.count()); };
    copy_elements(data, term(mine));
    for (std::size_t hop = 1; hop < count; ++hop) {
      const auto behind = (mine + count - hop) % count;
      plan.sends.push_back({members[(mine + hop) % count], span_of(data)});
      plan.receives.push_back({members[behind], span_of(term(behind))});
    }
    run_(plan);
    for (std::size_t i = 1; i < count; ++i) {
      plan.kernel(data.data(), i == 1 ? all.data() : data.data(), term(i).data(), data.bytes());
    }
  }

  /// Crosses the outermost boundary in two rounds, or in one if the data is small.
  void reduce_over_tree(view data, schedule& plan) {
    tree_passes passes{plan, plan};
    std::vector<int> leaders;
    if (data.bytes() <= direct_bytes) {
      const auto role = tree_.role_below_leaders();
      passes.add(span_of(data), role);
      if (!role.parent) leaders = tree_.leaders();
    } else {
      passes.add_in_pieces(span_of(data), tree_);
    }
    open_pipes(leaders, passes.up, plan);
    run_(passes.up);
    if (!leaders.empty()) reduce_directly(data, leaders, plan);
    run_(passes.down);
  }

  /// Opens the pipes to and from new peers by exchanging a byte. A rank sees a peer fail only
  /// through an open pipe, and a parent would otherwise open none until it had the result.
  void open_pipes(const std::vector<int>& leaders, const schedule& up, schedule plan) {
    std::byte sent{};
    std::byte received{};
    const auto open = [&](int peer) {
      if (peer == rank_ || is_connected_[static_cast<std::size_t>(peer)]) return;
      is_connected_[static_cast<std::size_t>(peer)] = true;
      plan.sends.push_back({peer, {&sent, 1}});
      plan.receives.push_back({peer, {&received, 1}});
    };
    for (const auto& each : up.receives) open(each.peer);
    for (const auto& each : up.sends) open(each.peer);
    for (const int peer : leaders) open(peer);
    if (!plan.receives.empty()) run_(plan);
  }

  /// Each slice goes around the ring to its owner, a segment at a time.
  void reduce_scatter(const operation& request, const schedule& empty_plan) {
    const auto type = request.in.type();
    const auto longest = cut(request.in, request.counts);
    const auto stride = std::min(segment_bytes / size_of(type), longest);
    const auto partial_sums = scratch(stride * (ranks() - 2), type);
    std::size_t first = 0;
    const auto segment_of = [&](auto slice) {
      const auto begin = std::min(first, slice.count());
      return slice.slice(begin, std::min(stride, slice.count() - begin));
    };
    do {
      auto plan = empty_plan;
      for (int hop = 1; hop <= size_; ++hop) {
        const auto terms = segment_of(slice_of(request.in, neighbour(-hop)));
        // Once the signatures have been compared, an empty transfer would only make a rank wait.
        if (terms.count() == 0 && first > 0) continue;
        if (hop == 1) {
          plan.sends.push_back({neighbour(1), span_of(terms)});
        } else if (hop == size_) {
          plan.receives.push_back({neighbour(-1), span_of(segment_of(request.out)), terms.data()});
        } else {
          const auto sum =
              partial_sums.slice(stride * static_cast<std::size_t>(hop - 2), terms.count());
          plan.receives.push_back({neighbour(-1), span_of(sum), terms.data()});
          plan.forward_last_receive(neighbour(1));
        }
      }
      run_(plan);
    } while ((first += stride) < longest);
  }

  void all_gather(const operation& request, schedule& plan) {
    cut(request.out, request.counts);
    copy_elements(request.in, slice_of(request.out, rank_));
    plan.sends.push_back({neighbour(1), span_of(request.in)});
    for (int hop = 1; hop < size_; ++hop) {
      if (hop > 1) plan.forward_last_receive(neighbour(1));
      plan.receives.push_back({neighbour(-1), span_of(slice_of(request.out, neighbour(-hop)))});
    }
    run_(plan);
  }

  void broadcast(view data, int root, schedule& plan) {
    if (rank_ == root) {
      plan.sends.push_back({neighbour(1), span_of(data)});
    } else {
      plan.receives.push_back({neighbour(-1), span_of(data)});
      if (neighbour(1) != root) plan.forward_last_receive(neighbour(1));
    }
    run_(plan);
  }

  void transfer(const operation& request, schedule& plan) {
    for_each_local_transfer(request, rank_, copy_elements);
    for (const auto& [data, to] : request.sends) {
      if (to != rank_) plan.sends.push_back({to, span_of(data), {}, data.type()});
    }
    for (const auto& [data, from] : request.receives) {
      if (from != rank_) plan.receives.push_back({from, span_of(data), nullptr, {}, data.type()});
    }
    run_(plan);
  }

  void barrier(schedule& plan) {
    std::byte token{};
    plan.kernel = {dtype::u8, reduction::max};
    all_reduce({&token, 1, dtype::u8}, plan);
  }

  rank_tree tree_;
  int rank_;
  int size_;
  int place_;
  bool keeps_to_ring_;
  runner run_;
  std::vector<bool> is_connected_;
  std::vector<std::size_t> edges_;
  std::vector<std::byte> scratch_;
};

}  // namespace stint::detail
