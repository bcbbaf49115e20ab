#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/call.hpp>
#include <stint/comm/communicator.hpp>
#include <stint/comm/detail/call_checks.hpp>
#include <stint/comm/detail/call_hooks.hpp>
#include <stint/comm/detail/decomposition.hpp>
#include <stint/core/detail/lifetime_token.hpp>
#include <stint/core/error.hpp>

namespace stint {

/// The base of a communicator. It checks the arguments of each call and hands it to the `Backend`'s
/// `enqueue(operation, stream)`. Through it and the backend's `is_busy()`, a job tells a rank that
/// hangs from those that wait for it, finds mismatched calls, and times communication.
///
/// Counts are in elements, one for each rank, and may be zero. Slices are packed in the order of
/// the ranks. A call copies its counts and its lists of transfers.
template <class Backend, class Stream>
class collectives {
 public:
  int rank() const { return rank_; }
  int size() const { return size_; }

  /// False if the backend's `enqueue` takes only a basic `call`. The other calls are then composed
  /// of basic ones where that is safe, and otherwise throw `config_error`.
  static constexpr bool has_all_calls() {
    return !requires(Backend& backend, const call& basic, Stream& stream) {
      backend.enqueue(basic, stream);
    };
  }

  void all_reduce(view data, Stream& stream, reduction op = reduction::sum) {
    detail::require_reducible(data.type(), op);
    submit({{call_kind::all_reduce, data, data, op}}, stream);
  }

  /// Only the root's `data` changes.
  void reduce(view data, int root, Stream& stream, reduction op = reduction::sum) {
    detail::require_reducible(data.type(), op);
    const auto result = checked(root) == rank_ ? data : data.slice(0, 0);
    operation request{{call_kind::reduce_scatter, data, result, op, root}};
    request.counts.resize(ranks());
    request.counts[static_cast<std::size_t>(root)] = data.count();
    submit(std::move(request), stream);
  }

  /// `out` gets this rank's slice of the result. It may be that slice of `in`.
  void reduce_scatter(const_view in, view out, Stream& stream, reduction op = reduction::sum) {
    detail::require_reducible(in.type(), op);
    detail::require_equal_slices("reduce_scatter", out, in, ranks());
    submit({{call_kind::reduce_scatter, in, out, op}}, stream);
  }

  /// All ranks give the same counts.
  void reduce_scatter(const_view in, view out, std::span<const std::size_t> counts, Stream& stream,
                      reduction op = reduction::sum) {
    detail::require_reducible(in.type(), op);
    const auto own = checked_slice("reduce_scatter", out, in, counts);
    submit({{call_kind::reduce_scatter, in, own, op}, unless_equal(counts)}, stream);
  }

  /// `in` may be this rank's slice of `out`.
  void all_gather(const_view in, view out, Stream& stream) {
    detail::require_equal_slices("all_gather", in, out, ranks());
    submit({{call_kind::all_gather, in, out}}, stream);
  }

  /// All ranks give the same counts.
  void all_gather(const_view in, view out, std::span<const std::size_t> counts, Stream& stream) {
    const auto own = checked_slice("all_gather", in, out, counts);
    submit({{call_kind::all_gather, own, out}, unless_equal(counts)}, stream);
  }

  /// Only the root's `out` counts, and the root's `in` may be its slice of that.
  void gather(const_view in, view out, int root, Stream& stream) {
    operation request{{.kind = call_kind::all_gather, .in = in, .to = checked(root)}};
    request.sends = {{in, root}};
    if (root == rank_) {
      const std::vector counts(ranks(), in.count());
      checked_slice("gather", in, out, counts);
      request.out = out;
      request.receives = slices_of<incoming>(out, counts);
    }
    submit(std::move(request), stream);
  }

  void broadcast(view data, int root, Stream& stream) {
    submit({{.kind = call_kind::broadcast, .in = data, .out = data, .from = checked(root)}},
           stream);
  }

  /// Slice `r` of `in` goes to rank `r`; slice `r` of `out` comes from it.
  void all_to_all(const_view in, view out, Stream& stream) {
    const auto slice = in.slice(0, in.count() / ranks());
    detail::require_equal_slices("all_to_all", slice, out, ranks());
    if (in.count() != out.count() || detail::views_overlap(in, out)) {
      throw config_error{"all_to_all needs two separate buffers of one size"};
    }
    const std::vector counts(ranks(), slice.count());
    submit({{call_kind::all_to_all, in, out},
            {},
            slices_of<outgoing>(in, counts),
            slices_of<incoming>(out, counts)},
           stream);
  }

  /// This rank's `sent[r]` is what rank `r` has in `received` for this rank.
  void all_to_all(const_view in, std::span<const std::size_t> sent, view out,
                  std::span<const std::size_t> received, Stream& stream) {
    detail::require_counts("all_to_all", sent, in, ranks());
    detail::require_counts("all_to_all", received, out, ranks());
    const bool is_one_type = in.type() == out.type() || in.count() == 0 || out.count() == 0;
    if (!is_one_type || detail::views_overlap(in, out)) {
      throw config_error{"all_to_all needs two separate buffers of one dtype"};
    }
    submit({{call_kind::all_to_all, in, out},
            {sent.begin(), sent.end()},
            slices_of<outgoing>(in, sent),
            slices_of<incoming>(out, received)},
           stream);
  }

  /// May hold up the stream until the peer receives. To swap data, use `send_receive`.
  void send(const_view in, int to, Stream& stream) {
    submit({{.kind = call_kind::send_receive, .in = in, .to = other(to)}, {}, {{in, to}}}, stream);
  }

  void receive(view out, int from, Stream& stream) {
    submit(
        {{.kind = call_kind::send_receive, .out = out, .from = other(from)}, {}, {}, {{out, from}}},
        stream);
  }

  /// Both at once, so that a ring of them cannot deadlock.
  void send_receive(const_view in, int to, view out, int from, Stream& stream) {
    submit({{call_kind::send_receive, in, out, reduction::sum, checked(to), checked(from)},
            {},
            {{in, to}},
            {{out, from}}},
           stream);
  }

  /// A batch of transfers that all progress together, so their order cannot deadlock. Those between
  /// two ranks match in their order, empty ones too, however the peer groups its own into calls.
  void send_receive(std::span<const outgoing> sends, std::span<const incoming> receives,
                    Stream& stream) {
    for (const auto& each : sends) checked(each.to);
    for (const auto& each : receives) checked(each.from);
    if (sends.empty() && receives.empty()) return;
    submit({{call_kind::send_receive},
            {},
            {sends.begin(), sends.end()},
            {receives.begin(), receives.end()}},
           stream);
  }

  void barrier(Stream& stream) { submit({{call_kind::barrier}}, stream); }

 private:
  friend Backend;
  friend detail::call_hooks;

  collectives(int rank, int size) : rank_{rank}, size_{size} { checked(rank); }

  std::size_t ranks() const { return static_cast<std::size_t>(size_); }

  void submit(operation request, Stream& stream) {
    detail::for_each_local_transfer(request, rank_, [](const_view, view) {});  // As a check.
    auto& backend = static_cast<Backend&>(*this);
    const auto record = [&](auto enqueue) {
      if (observer_) observer_(request);
      detail::call_hooks::timed(*this, stream, enqueue);
    };
    if constexpr (has_all_calls()) {
      record([&] { backend.enqueue(std::move(request), stream); });
    } else {
      const auto calls = detail::basic_calls_for(request, {rank_, size_});
      record([&] {
        for (const call& each : calls) backend.enqueue(each, stream);
      });
    }
  }

  int checked(int peer) const {
    if (peer >= 0 && peer < size_) return peer;
    throw config_error{"there is no rank " + std::to_string(peer) + " in a communicator of " +
                       std::to_string(size_)};
  }

  int other(int peer) const {
    if (peer != rank_) return checked(peer);
    throw config_error{"a rank can reach itself only with send_receive"};
  }

  /// Checks the buffer for this rank's slice of `whole`, and gives it that dtype if it is empty.
  template <class View>
  View checked_slice(const char* name, View given, const_view whole,
                     std::span<const std::size_t> counts) const {
    detail::require_counts(name, counts, whole, ranks());
    const auto own = counts.begin() + rank_;
    const auto first = std::accumulate(counts.begin(), own, std::size_t{0});
    detail::require_own_slice(name, given, whole.slice(first, *own), whole);
    return {given.data(), given.count(), whole.type()};
  }

  /// Equal counts make a basic call, for which backends have faster ways.
  static std::vector<std::size_t> unless_equal(std::span<const std::size_t> counts) {
    if (std::ranges::adjacent_find(counts, std::not_equal_to{}) == counts.end()) return {};
    return {counts.begin(), counts.end()};
  }

  /// A transfer with each rank.
  template <class Transfer, class View>
  static std::vector<Transfer> slices_of(View whole, std::span<const std::size_t> counts) {
    std::vector<Transfer> slices;
    slices.reserve(counts.size());
    for (std::size_t first = 0; const auto count : counts) {
      slices.push_back({whole.slice(first, count), static_cast<int>(slices.size())});
      first += count;
    }
    return slices;
  }

  int rank_;
  int size_;
  std::function<void(const operation&)> observer_;
  detail::time_marker<Stream> timer_;
  detail::lifetime_token lifetime_;
};

}  // namespace stint
