#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include <stint/testing/detail/communicator_fixture.hpp>

namespace stint::detail {

/// Checks the calls that `collectives` has beyond the basic ones. All ranks call `run`.
template <communicator Communicator>
class operation_suite : communicator_fixture<Communicator> {
  using fixture = communicator_fixture<Communicator>;
  using counts = std::vector<std::size_t>;

 public:
  using fixture::fixture;

  void run() {
    // All empty, single elements, and slices of several segments.
    for (const std::size_t unit : {0U, 1U, 70'001U}) {
      uneven_all_gather(unit);
      uneven_all_to_all(unit);
      gather(unit);
      single_batch(unit);
      if constexpr (Communicator::has_all_calls()) {
        uneven_reduce_scatter(unit);
        reduce(unit);
        batches(unit * 5);  // More than a backend buffers.
      }
    }
    if constexpr (Communicator::has_all_calls()) {
      averages<double>(100, 1e-6F);
      averages<float>(100, 1e-6F);
      averages<bfloat16>(100, 0.05F);
      averages<float16>(60'000, 0.01F);  // Two of these have no sum in fp16.
    }
    bad_arguments();
    comm_->barrier(stream_);
    comm_->wait();
  }

 private:
  using fixture::always;
  using fixture::comm_;
  using fixture::expect;
  using fixture::expect_refusal;
  using fixture::from;
  using fixture::me;
  using fixture::ranks;
  using fixture::stream_;

  buffer<float> floats(std::size_t count, auto formula) {
    return this->template filled<float>(count, formula);
  }

  /// Zero, one and two units in turn.
  counts skewed(std::size_t unit, std::size_t shift) const {
    counts each(ranks());
    for (std::size_t rank = 0; rank < ranks(); ++rank) each[rank] = (rank + shift) % 3 * unit;
    return each;
  }

  /// The elements of the slices before that rank's.
  static std::size_t before(const counts& slices, std::size_t rank) {
    return std::reduce(slices.begin(), slices.begin() + static_cast<std::ptrdiff_t>(rank));
  }

  /// The slice that element `i` is in, and its place there.
  static std::pair<std::size_t, std::size_t> locate(const counts& slices, std::size_t i) {
    std::size_t rank = 0;
    while (i >= slices[rank]) i -= slices[rank++];
    return {rank, i};
  }

  std::size_t sum_at(std::size_t i) const {
    std::size_t sum = 0;
    for (std::size_t rank = 0; rank < ranks(); ++rank) sum += from(rank)(i);
    return sum;
  }

  void uneven_all_gather(std::size_t unit) {
    for (const std::size_t shift : {0U, 1U}) {
      const auto slices = skewed(unit, shift);
      const auto mine = floats(slices[me()], from(me()));
      auto all = floats(before(slices, ranks()), always(0));
      comm_->all_gather(mine, all, skewed(unit, shift), stream_);
      expect("all_gather with counts", all, [&](std::size_t i) {
        const auto [rank, place] = locate(slices, i);
        return from(rank)(place);
      });
      all = floats(all.size(), from(me()));
      comm_->all_gather(view{all}.slice(before(slices, me()), slices[me()]), all, slices, stream_);
      expect("all_gather with counts, in place", all,
             [&](std::size_t i) { return from(locate(slices, i).first)(i); });
    }
  }

  void uneven_reduce_scatter(std::size_t unit) {
    for (const std::size_t shift : {0U, 1U}) {
      const auto slices = skewed(unit, shift);
      const auto first = before(slices, me());
      const auto whole = floats(before(slices, ranks()), from(me()));
      const auto mine = floats(slices[me()], always(0));
      const auto sums = [&](std::size_t i) { return sum_at(first + i); };
      comm_->reduce_scatter(whole, mine, skewed(unit, shift), stream_);
      expect("reduce_scatter with counts", mine, sums);
      const auto own = view{whole}.slice(first, mine.size());
      const auto copy = floats(mine.size(), always(0));
      comm_->reduce_scatter(whole, own, slices, stream_);
      comm_->device().copy(copy.data(), own.data(), own.bytes(), stream_);
      expect("reduce_scatter with counts, in place", copy, sums);
    }
  }

  void uneven_all_to_all(std::size_t unit) {
    const auto sent_by = [&](std::size_t rank) { return skewed(unit, 2 * rank + 1); };
    counts received;
    counts origins;  // Where each slice lies in its sender's buffer.
    for (std::size_t rank = 0; rank < ranks(); ++rank) {
      received.push_back(sent_by(rank)[me()]);
      origins.push_back(before(sent_by(rank), me()));
    }
    const auto in = floats(before(sent_by(me()), ranks()), from(me()));
    const auto out = floats(before(received, ranks()), always(0));
    comm_->all_to_all(in, sent_by(me()), out, received, stream_);
    expect("all_to_all with counts", out, [&](std::size_t i) {
      const auto [rank, place] = locate(received, i);
      return from(rank)(origins[rank] + place);
    });
  }

  void gather(std::size_t count) {
    for (const int root : {0, comm_->size() - 1}) {
      const auto mine = floats(count, from(me()));
      const auto all = floats(root == comm_->rank() ? count * ranks() : 0, always(0));
      comm_->gather(mine, all, root, stream_);
      expect("gather", all, [&](std::size_t i) { return from(i / count)(i % count); });
    }
    const auto all = floats(count * ranks(), from(me()));
    comm_->gather(view{all}.slice(me() * count, count), all, 0, stream_);
    expect("gather in place", all,
           [&](std::size_t i) { return from(me() == 0 ? i / count : me())(i); });
  }

  void reduce(std::size_t count) {
    for (const int root : {0, comm_->size() - 1}) {
      const auto data = floats(count, from(me()));
      comm_->reduce(data, root, stream_);
      expect("reduce", data,
             [&](std::size_t i) { return root == comm_->rank() ? sum_at(i) : from(me())(i); });
    }
    const auto highest = floats(count, always(me()));
    comm_->reduce(highest, 0, stream_, reduction::max);
    expect("reduce by max", highest, always(me() == 0 ? ranks() - 1 : me()));
  }

  /// The ranks' values are spread evenly from `largest` down to half of that.
  template <class T>
  void averages(float largest, float tolerance) {
    const auto step = largest / static_cast<float>(2 * ranks());
    const auto given = largest - step * static_cast<float>(me());
    const auto mean = largest - step * static_cast<float>(ranks() - 1) / 2;
    const auto values = [&](std::size_t count) {
      return this->template filled<T>(count, always(given));
    };
    const auto op = reduction::average;
    auto result = values(101);
    comm_->all_reduce(result, stream_, op);
    expect("all_reduce by average", result, always(mean), tolerance);
    result = values(101);
    comm_->reduce(result, 0, stream_, op);
    expect("reduce by average", result, always(me() == 0 ? mean : given), tolerance);
    for (const auto& slices : {counts(ranks(), 50), skewed(50, 1)}) {
      const auto whole = values(before(slices, ranks()));
      result = values(slices[me()]);
      comm_->reduce_scatter(whole, result, slices, stream_, op);
      expect("reduce_scatter by average", result, always(mean), tolerance);
      expect("the input of an average", whole, always(given), tolerance);
    }
  }

  int ahead() const { return (comm_->rank() + 1) % comm_->size(); }
  int behind() const { return (comm_->rank() + comm_->size() - 1) % comm_->size(); }

  /// One send and one receive, beside a transfer to this rank itself.
  void single_batch(std::size_t count) {
    const auto mine = floats(count, from(me()));
    const auto copy = floats(count, always(0));
    const auto theirs = floats(count, always(0));
    comm_->send_receive(std::array<outgoing, 2>{{{mine, comm_->rank()}, {mine, ahead()}}},
                        std::array<incoming, 2>{{{copy, comm_->rank()}, {theirs, behind()}}},
                        stream_);
    comm_->send_receive({}, {}, stream_);
    expect("a batch to the rank itself", copy, from(me()));
    expect("a batch", theirs, from(static_cast<std::size_t>(behind())));
  }

  /// Each rank sends three messages to every rank, of which the second is empty. Odd ranks group
  /// their calls differently.
  void batches(std::size_t unit) {
    const counts sizes{unit, 0, unit / 2 + 1};
    const auto total = before(sizes, sizes.size());
    const auto mine = floats(total, from(me()));
    const auto all = floats(total * ranks(), always(0));
    std::vector<outgoing> sends;
    std::vector<incoming> receives;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      for (std::size_t peer = 0; peer < ranks(); ++peer) {
        const auto first = before(sizes, i);
        sends.push_back({view{mine}.slice(first, sizes[i]), static_cast<int>(peer)});
        receives.push_back(
            {view{all}.slice(peer * total + first, sizes[i]), static_cast<int>(peer)});
      }
    }
    const auto at_once = me() % 2 == 0 ? sends.size() : ranks();
    for (std::size_t first = 0; first < sends.size(); first += at_once) {
      comm_->send_receive(std::span{sends}.subspan(first, at_once),
                          std::span{receives}.subspan(first, at_once), stream_);
    }
    expect("batches", all, [&](std::size_t i) { return from(i / total)(i % total); });
    if (ranks() > 1 && me() < 2) batch_against_plain_calls(unit);
  }

  void batch_against_plain_calls(std::size_t count) {
    const auto mine = floats(2 * count, from(me()));
    const auto theirs = floats(2 * count, always(0));
    const auto part = [&](view whole, std::size_t i) { return whole.slice(i * count, count); };
    if (me() == 0) {
      comm_->send_receive(std::array<outgoing, 2>{{{part(mine, 0), 1}, {part(mine, 1), 1}}},
                          std::array<incoming, 2>{{{part(theirs, 0), 1}, {part(theirs, 1), 1}}},
                          stream_);
    } else {
      for (const std::size_t i : {0U, 1U}) {
        comm_->send(part(mine, i), 0, stream_);
        comm_->receive(part(theirs, i), 0, stream_);
      }
    }
    expect("a batch that meets plain calls", theirs, from(1 - me()));
  }

  void bad_arguments() {
    const auto one = floats(1, always(0));
    const auto all = floats(ranks(), always(0));
    const auto more = floats(ranks(), always(0));
    const auto integers = this->template filled<std::int32_t>(ranks(), always(0));
    const counts ones(ranks(), 1);
    const counts twos(ranks(), 2);
    expect_refusal("a count too many",
                   [&] { comm_->all_gather(one, all, counts(ranks() + 1, 1), stream_); });
    expect_refusal("counts beyond their buffer",
                   [&] { comm_->all_to_all(all, ones, more, twos, stream_); });
    expect_refusal("a slice of the wrong size",
                   [&] { comm_->reduce_scatter(all, view{}, ones, stream_); });
    expect_refusal("all_to_all with counts in place",
                   [&] { comm_->all_to_all(all, ones, all, ones, stream_); });
    expect_refusal("all_to_all between dtypes",
                   [&] { comm_->all_to_all(all, ones, integers, ones, stream_); });
    expect_refusal("an average of integers",
                   [&] { comm_->all_reduce(integers, stream_, reduction::average); });
    expect_refusal("a root that is no rank", [&] { comm_->gather(one, all, -1, stream_); });
    expect_refusal("a send to the rank itself without a receive", [&] {
      comm_->send_receive(std::array{outgoing{one, comm_->rank()}}, {}, stream_);
    });
  }
};

}  // namespace stint::detail
