#include <stint/metrics/detail/event_pages.hpp>

#include "support.hpp"

using doctest::Approx;
using stint::event;

namespace {

event step(double time, std::int64_t number, std::int64_t generation = 1, double blocked = 0) {
  return {"step", generation, {{"step", number}, {"flops", 10.0}, {"blocked_s", blocked}}, time};
}

event generation(double time, std::size_t ranks, double started) {
  return {"generation",
          1,
          {{"members", std::vector<stint::member>(ranks)}, {"wanted", 2.0}, {"started", started}},
          time};
}

event restore(double time, std::int64_t number) {
  return {"restore", 1, {{"step", number}, {"peak_flops", 10.0}}, time};
}

}  // namespace

TEST_SUITE_BEGIN("metrics");

TEST_CASE("every rank-second is booked to one cause") {
  const auto run = stint::summarise({generation(102, 2, 100),
                                     restore(103, 0),
                                     step(104, 1),
                                     step(105.5, 2, 1, 0.5),
                                     {"fault", 1, {}, 106},
                                     generation(106.5, 1, 100),
                                     restore(107, 2),
                                     step(109, 3),
                                     // The whole job is lost, and resumes from step 2.
                                     generation(120, 2, 119),
                                     restore(121, 2),
                                     step(122, 3),
                                     {"finish", 1, {{"blocked_s", 1.0}}, 124},
                                     // Much later, it is continued.
                                     generation(1001, 2, 1000),
                                     restore(1001, 3),
                                     step(1002, 4)});
  const std::map<std::string, double> expected{
      {"startup", 12},      {"checkpoint_stall", 3}, {"regrouping", 2},        {"restore", 1},
      {"missing_ranks", 2}, {"repeated_work", 2},    {"between_restarts", 20}, {"other", 2}};
  CHECK(run.badput == expected);
  CHECK(run.productive == Approx(8));
  CHECK(run.allocated == Approx(52));
  CHECK(run.goodput() == Approx(8.0 / 52));
  CHECK(run.mfu.value_or(0) == Approx(0.5));
  CHECK(run.steps == 4);
  CHECK(run.repeated_steps == 1);
  CHECK(run.faults == 1);
}

TEST_CASE("a step that a zombie logs late does not undo its successors' work") {
  auto resumed = restore(3, 1);
  resumed.generation = 2;
  const auto run = stint::summarise({generation(0, 2, 0), restore(0, 0), step(1, 1), resumed,
                                     step(4, 2, 2), step(5, 3, 2), step(6, 2, 1)});
  CHECK(run.steps == 3);
  CHECK(run.repeated_steps == 0);
}

TEST_CASE("the log keeps every field, and a torn line costs only itself") {
  const test::scratch_dir dir;
  const event written{"fault",
                      3,
                      {{"cause", "a \"quoted\"\nline"},
                       {"step", std::int64_t{7}},
                       {"loss", 0.25},
                       {"culprits", std::vector<stint::member>{{1, "node", 42}}}},
                      12.5};
  stint::event_log{dir.store()}.record(written);
  dir.store().append("events/torn.jsonl", stint::detail::bytes_of(R"({"event":"step","ti)"));

  const auto history = stint::read_events(dir.store());
  REQUIRE(history.events.size() == 1);
  const auto& read = history.events[0];
  CHECK(read.time == 12.5);
  CHECK(read.number("step") == 7);
  CHECK(read.number("loss") == 0.25);
  CHECK(stint::notice_of(read) ==
        "fault in generation 3: a \"quoted\"\nline: rank 1 (pid 42 on node)");
  CHECK(history.unreadable == std::vector{dir.path("events/torn.jsonl") + ":1"});
}

TEST_CASE("a successor logs exactly the steps that died with the recorder") {
  const test::scratch_dir dir;
  stint::event_log{dir.store()}.record(step(1, 1));
  stint::event_log{dir.store()}.record_missing({step(1, 1), step(2, 2), step(3, 3)});
  std::vector<double> steps;
  for (const auto& each : stint::read_events(dir.store()).events)
    steps.push_back(each.number("step"));
  CHECK(steps == std::vector<double>{1, 2, 3});
  stint::event_log{dir.store()}.record(step(4, 2, 2));
  CHECK(stint::last_logged_step(dir.store()) == stint::version{2, 2});
}

TEST_CASE("FLOPs are counted as PaLM counts them") {
  CHECK(stint::flops_per_token({.parameters = 1000, .layers = 2, .width = 8, .context = 4}) ==
        6768);
}

TEST_CASE("a paged log leaves full pages alone, and makes up for an outage") {
  struct flaky_store : stint::directory_store {
    std::vector<std::string>* written;
    const bool* is_down;

    void replace(const std::string& key, std::span<const std::byte> bytes) const {
      if (*is_down) throw stint::storage_error{"down"};
      written->push_back(key);
      directory_store::replace(key, bytes);
    }
  };
  const test::scratch_dir dir;
  std::vector<std::string> written;
  bool is_down = false;
  const stint::any_store run = flaky_store{dir.store(), &written, &is_down};
  stint::detail::event_pages pages;
  pages.add(run, "a", std::string(stint::detail::event_pages::page_bytes, 'x'));
  pages.add(run, "a", "1");
  is_down = true;
  pages.add(run, "a", "2");
  pages.add(run, "b", "3");
  is_down = false;
  pages.add(run, "b", "4");
  CHECK(written == std::vector<std::string>{"a.000000.jsonl", "a.000001.jsonl", "a.000001.jsonl",
                                            "b.000002.jsonl"});
  CHECK(stint::detail::read_text(run, "a.000001.jsonl") == "12");
  CHECK(stint::detail::read_text(run, "b.000002.jsonl") == "34");
}

TEST_SUITE_END();
