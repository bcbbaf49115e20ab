#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <stint/comm/reducer.hpp>
#include <stint/testing/detail/communicator_fixture.hpp>

namespace stint::detail {

/// Compares the basic calls, splits and the reducer with arithmetic. All ranks call `run`.
template <communicator Communicator>
class communicator_suite : communicator_fixture<Communicator> {
  using fixture = communicator_fixture<Communicator>;

 public:
  using fixture::fixture;

  void run() {
    // Empty, fewer elements than ranks, the direct path, the ring, and several uneven slices.
    for (const std::size_t count : {0U, 1U, 1001U, 20'011U, 700'001U}) {
      reductions<float>(count);
      movements(count);
    }
    for (const std::size_t count : {37U, 20'011U}) {
      reductions<double>(count);
      reductions<bfloat16>(count);
      reductions<float16>(count);
      reductions<std::int8_t>(count);
      reductions<std::uint8_t>(count);
      reductions<std::int32_t>(count);
      reductions<std::uint32_t>(count);
      reductions<std::int64_t>(count);
      reductions<std::uint64_t>(count);
    }
    bad_arguments();
    reducer_sums();
    reducer_overlaps();
    groups();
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

  template <class T>
  void reductions(std::size_t count) {
    const auto given = [](std::size_t rank, std::size_t i) {
      return static_cast<int>((i * 7 + rank * 3) % 11) - (std::is_unsigned_v<T> ? 0 : 5);
    };
    for (const auto op : {reduction::sum, reduction::min, reduction::max}) {
      const auto reduced = [&](std::size_t i) {
        int result = given(0, i);
        for (std::size_t rank = 1; rank < ranks(); ++rank) {
          const int next = given(rank, i);
          if (op == reduction::sum) result += next;
          if (op == reduction::min) result = std::min(result, next);
          if (op == reduction::max) result = std::max(result, next);
        }
        return result;
      };
      const auto mine = [&](std::size_t i) { return given(me(), i); };
      auto data = this->template filled<T>(count, mine);
      comm_->all_reduce(data, stream_, op);
      expect("all_reduce by " + name_of(op), data, reduced);
      const auto whole = this->template filled<T>(count * ranks(), mine);
      comm_->reduce_scatter(whole, data, stream_, op);
      expect("reduce_scatter by " + name_of(op), data,
             [&](std::size_t i) { return reduced(me() * count + i); });
    }
  }

  void movements(std::size_t count) {
    const auto mine = this->template filled<std::uint8_t>(count, from(me()));
    auto one = this->template filled<std::uint8_t>(count, from(me()));
    auto all = this->template filled<std::uint8_t>(count * ranks(), from(99));

    comm_->all_gather(mine, all, stream_);
    expect("all_gather", all, [&](std::size_t i) { return from(i / count)(i % count); });

    auto in_place = this->template filled<std::uint8_t>(count * ranks(), from(me()));
    comm_->all_gather(view{in_place}.slice(me() * count, count), in_place, stream_);
    expect("all_gather in place", in_place, [&](std::size_t i) { return from(i / count)(i); });

    const auto sent = this->template filled<std::uint8_t>(count * ranks(), from(me()));
    comm_->all_to_all(sent, all, stream_);
    expect("all_to_all", all,
           [&](std::size_t i) { return from(i / count)(me() * count + i % count); });

    const int last = comm_->size() - 1;
    comm_->broadcast(one, last, stream_);
    expect("broadcast", one, from(ranks() - 1));

    const int behind = (comm_->rank() + last) % comm_->size();
    comm_->send_receive(mine, (comm_->rank() + 1) % comm_->size(), one, behind, stream_);
    comm_->barrier(stream_);
    expect("send_receive", one, from(static_cast<std::size_t>(behind)));

    if (last > 0 && comm_->rank() == 0) comm_->send(mine, last, stream_);
    if (last > 0 && comm_->rank() == last) {
      comm_->receive(one, 0, stream_);
      expect("receive", one, from(0));
    }
    comm_->wait();
  }

  void bad_arguments() {
    auto three = this->template filled<float>(3, always(0));
    auto many = this->template filled<float>(4 * ranks(), always(0));
    auto shorts = this->template filled<std::int16_t>(2, always(0));
    expect_refusal("a buffer of the wrong size", [&] { comm_->all_gather(three, many, stream_); });
    expect_refusal("a root that is no rank",
                   [&] { comm_->broadcast(three, comm_->size(), stream_); });
    expect_refusal("reducing I16", [&] { comm_->all_reduce(shorts, stream_, reduction::sum); });
    expect_refusal("all_to_all in place", [&] { comm_->all_to_all(many, many, stream_); });
  }

  /// Flat and scattered gradients, in whatever order they come, step after step.
  void reducer_sums() {
    const auto flat = this->template filled<float>(3000, always(me()));
    const auto loose = this->template filled<float>(10, always(1));
    const auto wide = this->template filled<double>(10, always(2));
    const view all{flat};
    reducer sums{*comm_,
                 {all.slice(2000, 1000), all.slice(1000, 1000), all.slice(0, 1000), loose, wide},
                 8000};
    for (std::size_t step = 0, times = 1; step < 3; ++step, times *= ranks()) {
      // One gradient is never reported, and each rank has its own order.
      for (std::size_t i = 0; i < 4; ++i) sums.ready((i + me()) % 4, stream_);
      require_that(throws<config_error>([&] { sums.ready(0, stream_); }),
                   "a gradient is ready once in a step");
      sums.finish(stream_);
      expect("the reducer", flat, always(times * ranks() * (ranks() - 1) / 2));
      expect("the reducer", loose, always(times * ranks()));
      expect("the reducer", wide, always(2 * times * ranks()));
    }
  }

  /// A full bucket is summed while backward is still going on.
  void reducer_overlaps() {
    const auto late_layer = this->template filled<float>(1, always(1));
    const auto early_layer = this->template filled<float>(1, always(1));
    reducer sums{*comm_, {late_layer, early_layer}, sizeof(float)};
    sums.ready(0, stream_);
    comm_->wait();
    expect("an early bucket", late_layer, always(ranks()));
    expect("an early bucket", early_layer, always(1));
    sums.finish(stream_);
    expect("the reducer", early_layer, always(ranks()));
  }

  void groups() {
    auto group = comm_->split(comm_->rank() % 2, -comm_->rank());
    require_that(group.size() == (comm_->size() + 1 - comm_->rank() % 2) / 2,
                 "a split has the ranks of one color");
    require_that(group.rank() == group.size() - 1 - comm_->rank() / 2,
                 "a split is in the order of its keys");
    auto highest = this->template filled<std::int32_t>(1, [&](std::size_t /*i*/) { return me(); });
    group.broadcast(highest, 0, stream_);
    group.wait();
    expect("broadcast in a split", highest,
           [&](std::size_t /*i*/) { return comm_->rank() + 2 * group.rank(); });
    comm_->barrier(stream_);
    comm_->wait();
  }
};

}  // namespace stint::detail
