// Exposed communication and the pipeline's bubble, from the marks on a stream to the ledger.
#include <stint/elastic/detail/groups/stream_metrics.hpp>
#include <stint/metrics/detail/exposed_communication.hpp>

#include "support.hpp"

using doctest::Approx;
using stint::seconds;
using namespace stint::detail;

namespace {

/// The CPU, with a clock that the test sets.
struct scripted_cpu : stint::cpu {
  static inline seconds now{};

  struct stamp {
    explicit stamp(const scripted_cpu& /*device*/) {}
    void record(stream& /*on*/) { time = now; }
    seconds since(const stamp& earlier) const { return time - earlier.time; }
    seconds time{};
  };

  static scripted_cpu for_local_rank(int /*local_rank*/) { return {}; }
};

/// Stage `s` of four waits `s` + 1 tenths of a second for the pipeline, in a pass of 1 s or less.
stint::step_vote vote_of(int ranks) {
  stint::step_vote all;
  for (int rank = 0; rank < ranks; ++rank) {
    const seconds idle{0.1 * (rank % 4 + 1)};
    stream_times times{{{"pipeline", idle}}, seconds{rank % 4 == 0 ? 1 : 0.9}, idle};
    if (rank % 2 == 0) times.waits["data"] = seconds{20 + 1e-6 * rank};
    stint::step_vote mine{rank};
    stream_metrics::count(times, mine);
    all.raw().merge(mine.raw());
  }
  return all;
}

}  // namespace

TEST_SUITE_BEGIN("stream_times");

TEST_CASE("a wait counts once, for the outermost group, and only on the stream of the commit") {
  using enum time_mark;
  wait_timer<scripted_cpu> timer{scripted_cpu{}};
  stint::cpu::stream compute;
  stint::cpu::stream side;
  CHECK_FALSE(timer.take(compute));
  const auto mark = [&](double time, time_mark what, const char* group) {
    scripted_cpu::now = seconds{time};
    timer.mark(compute, what, group);
    timer.mark(side, what, "ignored");
  };
  mark(0, pass_begins, "pipeline");
  mark(1, wait_begins, "pipeline");
  mark(2, wait_begins, "tensor");
  mark(3, wait_ends, "tensor");
  mark(5, wait_ends, "pipeline");
  mark(6, wait_begins, "tensor");
  mark(8, wait_ends, "tensor");
  mark(10, pass_ends, "pipeline");
  mark(11, wait_begins, "pipeline");
  mark(12, wait_ends, "pipeline");
  mark(20, pass_begins, "pipeline");
  mark(23, pass_ends, "pipeline");
  const auto times = timer.take(compute).value_or(stream_times{});
  CHECK(times.waits ==
        std::map<std::string, seconds>{{"pipeline", seconds{5}}, {"tensor", seconds{2}}});
  CHECK(times.in_passes == seconds{13});
  CHECK(times.idle_in_passes == seconds{4});
}

TEST_CASE("the vote gives the mean waits and the bubble, in a size that the ranks do not change") {
  constexpr int ranks = 4096;
  const auto vote = vote_of(ranks);
  CHECK(vote.raw().bytes() == vote_of(4).raw().bytes());
  stint::event step{"step"};
  stream_metrics::annotate(step, vote, ranks + 1);
  CHECK(step.fields.empty());
  stream_metrics::annotate(step, vote, ranks);
  CHECK(step.number("exposed.pipeline") == Approx(0.25));
  CHECK(step.number("exposed.data") == Approx((20 + 1e-6 * 2047) / 2).epsilon(1e-7));
  CHECK(step.number("bubble") == Approx(1 - (0.925 - 0.25) / 1).epsilon(0.004));
}

TEST_CASE("a run's bubble weighs each step by its pass, and a log without the fields has none") {
  exposed_communication totals;
  stint::run_summary run;
  totals.add({"step", 1, {{"compute_s", 1.0}}});
  totals.fill_in(run);
  CHECK((run.exposed.empty() && !run.bubble));
  totals.add({"step", 1, {{"exposed.data", 1.0}, {"pass_s", 1.0}, {"bubble", 0.5}}});
  totals.add({"step", 1, {{"exposed.tensor", 3.0}, {"pass_s", 3.0}, {"bubble", 0.25}}});
  totals.fill_in(run);
  CHECK(run.exposed == std::map<std::string, double>{{"data", 0.5}, {"tensor", 1.5}});
  CHECK(run.bubble == 1.25 / 4);
}
