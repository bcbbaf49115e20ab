#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#include <stint/comm/detail/schedule.hpp>
#include <stint/core/mesh.hpp>

namespace stint::detail {

/// Turns calls into schedules. The order of every sum depends only on the ring and the element
/// count, never on timing, and all ranks end with the same bits.
class host_algorithms {
 public:
  using runner = std::function<void(const schedule&)>;

  host_algorithms(int rank, std::vector<int> ring, runner run)
      : rank_{rank},
        size_{static_cast<int>(ring.size())},
        place_{static_cast<int>(std::ranges::find(ring, rank) - ring.begin())},
        ring_{std::move(ring)},
        run_{std::move(run)} {}

  void perform(const call& request) {
    if (size_ == 1) return copy(request.in, request.out);
    schedule plan{signature::of(request, request.in), signature::of(request, request.in)};
    if (request.kind <= call_kind::reduce_scatter) {
      plan.kernel = {request.in.type(), request.op};
    }
    switch (request.kind) {
      case call_kind::all_reduce:
        return all_reduce(request.out, plan);
      case call_kind::reduce_scatter:
        return reduce_scatter(request.in, request.out, plan);
      case call_kind::all_gather:
        return all_gather(request.in, request.out, plan);
      case call_kind::broadcast:
        return broadcast(request.out, request.from, plan);
      case call_kind::all_to_all:
        return all_to_all(request.in, request.out, plan);
      case call_kind::send_receive:
        return send_receive(request, plan);
      case call_kind::barrier:
        return barrier(plan);
    }
  }

 private:
  /// Small enough that a segment is still in the cache when it is forwarded.
  static constexpr std::size_t segment_bytes = std::size_t{256} << 10U;
  /// Up to here, one hop to every rank beats the ring's 2(n - 1) hops.
  static constexpr std::size_t direct_bytes = std::size_t{16} << 10U;
  static constexpr int direct_ranks = 8;

  template <class Byte>
  static std::span<Byte> span_of(basic_view<Byte> data) {
    return {data.data(), data.bytes()};
  }

  static void copy(const_view from, view to) {
    if (from.bytes() > 0 && from.data() != to.data()) {
      std::memcpy(to.data(), from.data(), from.bytes());
    }
  }

  template <class View>
  View share(View whole, int index) const {
    const auto [begin, end] =
        position{index, size_}.share_of(static_cast<std::int64_t>(whole.count()));
    return whole.slice(static_cast<std::size_t>(begin), static_cast<std::size_t>(end - begin));
  }

  /// The rank that many places further along the ring.
  int neighbour(int places) const {
    return ring_[static_cast<std::size_t>(((place_ + places) % size_ + size_) % size_)];
  }

  view scratch(std::size_t count, dtype type) {
    scratch_.resize(std::max(scratch_.size(), count * size_of(type)));
    return {scratch_.data(), count, type};
  }

  void all_reduce(view data, schedule& plan) {
    if (data.bytes() <= direct_bytes && size_ <= direct_ranks) return reduce_directly(data, plan);
    const auto slice_count = ring_.size() * segment_bytes / size_of(data.type());
    for (std::size_t first = 0; first < data.count(); first += slice_count) {
      const auto slice = data.slice(first, std::min(slice_count, data.count() - first));
      plan.outflows.push_back({neighbour(1), span_of(share(slice, rank_))});
      for (int hop = 1; hop <= 2 * (size_ - 1); ++hop) {
        if (hop > 1) plan.forward_last_inflow(neighbour(1));
        const auto segment = span_of(share(slice, neighbour(-hop)));
        plan.inflows.push_back({neighbour(-1), segment, hop < size_ ? segment.data() : nullptr});
      }
    }
    run_(plan);
  }

  void reduce_directly(view data, schedule& plan) {
    const auto all = scratch(data.count() * ring_.size(), data.type());
    copy(data, share(all, rank_));
    for (int hop = 1; hop < size_; ++hop) {
      plan.outflows.push_back({neighbour(hop), span_of(data)});
      plan.inflows.push_back({neighbour(-hop), span_of(share(all, neighbour(-hop)))});
    }
    run_(plan);
    for (int rank = 1; rank < size_; ++rank) {
      plan.kernel(data.data(), rank == 1 ? all.data() : data.data(), share(all, rank).data(),
                  data.bytes());
    }
  }

  void reduce_scatter(const_view in, view out, const schedule& empty_plan) {
    const auto segment_count = segment_bytes / size_of(in.type());
    for (std::size_t first = 0; first < out.count(); first += segment_count) {
      const auto count = std::min(segment_count, out.count() - first);
      const auto mine_for = [&](int rank) { return share(in, rank).slice(first, count); };
      const auto partial_sums = scratch(count * ring_.size(), in.type());
      auto plan = empty_plan;
      plan.outflows.push_back({neighbour(1), span_of(mine_for(neighbour(-1)))});
      for (int hop = 2; hop <= size_; ++hop) {
        if (hop > 2) plan.forward_last_inflow(neighbour(1));
        const int owner = neighbour(-hop);
        const auto sum = owner == rank_ ? out.slice(first, count) : share(partial_sums, owner);
        plan.inflows.push_back({neighbour(-1), span_of(sum), mine_for(owner).data()});
      }
      run_(plan);
    }
  }

  void all_gather(const_view in, view out, schedule& plan) {
    copy(in, share(out, rank_));
    plan.outflows.push_back({neighbour(1), span_of(in)});
    for (int hop = 1; hop < size_; ++hop) {
      if (hop > 1) plan.forward_last_inflow(neighbour(1));
      plan.inflows.push_back({neighbour(-1), span_of(share(out, neighbour(-hop)))});
    }
    run_(plan);
  }

  void broadcast(view data, int root, schedule& plan) {
    if (rank_ == root) {
      plan.outflows.push_back({neighbour(1), span_of(data)});
    } else {
      plan.inflows.push_back({neighbour(-1), span_of(data)});
      if (neighbour(1) != root) plan.forward_last_inflow(neighbour(1));
    }
    run_(plan);
  }

  void all_to_all(const_view in, view out, schedule& plan) {
    copy(share(in, rank_), share(out, rank_));
    for (int hop = 1; hop < size_; ++hop) {
      plan.outflows.push_back({neighbour(hop), span_of(share(in, neighbour(hop)))});
      plan.inflows.push_back({neighbour(-hop), span_of(share(out, neighbour(-hop)))});
    }
    run_(plan);
  }

  void send_receive(const call& request, schedule& plan) {
    if (request.to == rank_) return copy(request.in, request.out);
    plan.expecting = signature::of(request, request.out);
    if (request.to != call::nobody) plan.outflows.push_back({request.to, span_of(request.in)});
    if (request.from != call::nobody) plan.inflows.push_back({request.from, span_of(request.out)});
    run_(plan);
  }

  void barrier(schedule& plan) {
    std::byte token{};
    plan.kernel = {dtype::u8, reduction::max};
    all_reduce({&token, 1, dtype::u8}, plan);
  }

  int rank_;
  int size_;
  int place_;
  std::vector<int> ring_;
  runner run_;
  std::vector<std::byte> scratch_;
};

}  // namespace stint::detail
