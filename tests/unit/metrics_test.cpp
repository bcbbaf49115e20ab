#include <stint/elastic/detail/checkpointing/save_schedule.hpp>
#include <stint/metrics/detail/event_files.hpp>

#include "support.hpp"

using doctest::Approx;
using stint::event;

namespace {

event step(double time, std::int64_t number, std::int64_t generation = 1, double blocked = 0) {
  return {"step", generation, {{"step", number}, {"flops", 10.0}, {"blocked_s", blocked}}, time};
}

event generation(double time, std::int64_t number, std::size_t ranks, double started) {
  return {"generation",
          number,
          {{"members", std::vector<stint::member>(ranks, {0, "", int(started)})},
           {"wanted", 2.0},
           {"started", started},
           {"host", "host" + std::to_string(number)}},
          time};
}

event restore(double time, std::int64_t generation, std::int64_t number) {
  return {"restore",
          generation,
          {{"step", number}, {"peak_flops", 10.0}, {"ranks", 2.0}, {"wanted", 2.0}},
          time};
}

event with(event news, const std::map<std::string, event::value>& more) {
  for (const auto& [name, value] : more) news.fields[name] = value;
  return news;
}

/// The second coordinator's clock is off by `skew`, and the first's jumps by as much.
std::vector<event> run_with_a_fault(double skew) {
  return {
      generation(102, 1, 2, 100),
      restore(103, 1, 0),
      with(step(104, 1), {{"elapsed_s", 1.0}}),
      with(step(105 + skew, 2), {{"elapsed_s", 2.0}}),
      {"fault", 1, {}, 106 + skew},
      with(generation(107 + skew, 2, 2, 100), {{"started", 100 + skew}}),
      with(restore(108 + skew, 2, 2), {{"previous", std::int64_t{1}}, {"since_previous_s", 5.0}}),
      with(step(109 + skew, 3, 2), {{"elapsed_s", 1.0}})};
}

}  // namespace

TEST_SUITE_BEGIN("metrics");

TEST_CASE("every rank-second is booked to one cause") {
  const auto run = stint::summarise({generation(102, 1, 2, 100),
                                     restore(103, 1, 0),
                                     step(104, 1),
                                     step(105.5, 2, 1, 0.5),
                                     {"fault", 1, {}, 106},
                                     generation(106.5, 2, 1, 100),
                                     restore(107, 2, 2),
                                     step(109, 3, 2),
                                     // The whole job is lost, and resumes from step 2.
                                     generation(120, 3, 2, 119),
                                     restore(121, 3, 2),
                                     step(122, 3, 3),
                                     {"finish", 3, {{"blocked_s", 1.0}}, 124},
                                     // Much later, it is continued.
                                     generation(1001, 4, 2, 1000),
                                     restore(1001, 4, 3),
                                     step(1002, 4, 4)});
  const std::map<std::string, double> expected{
      {"startup", 12}, {"checkpoint_stall", 3}, {"detection", 1},     {"regrouping", 1},
      {"restore", 1},  {"missing_ranks", 2},    {"repeated_work", 2}, {"between_restarts", 20},
      {"other", 2},    {"data_wait", 0},        {"slow_steps", 0}};
  CHECK(run.badput == expected);
  CHECK(run.productive == Approx(8));
  CHECK(run.allocated == Approx(52));
  CHECK(run.goodput() == Approx(8.0 / 52));
  CHECK(run.mfu.value_or(0) == Approx(0.5));
  CHECK(run.steps == 4);
  CHECK(run.repeated_steps == 1);
  CHECK(run.faults == 1);
}

TEST_CASE("a step that a regrouping has settled does not hide the time to detect the fault") {
  const auto run = stint::summarise({generation(0, 1, 2, 0),
                                     restore(0, 1, 0),
                                     step(1, 1),
                                     step(2, 2),
                                     {"fault", 1, {}, 13},
                                     generation(14, 2, 2, 0),
                                     step(14, 3),
                                     restore(15, 2, 3),
                                     step(16, 4, 2)});
  CHECK(run.productive == 2 * 4);
  CHECK(run.badput.at("detection") == 2 * 10);
  CHECK(run.badput.at("regrouping") == 2 * 1);
}

TEST_CASE("sections, data and spares have lines of their own") {
  const auto run = stint::summarise(
      {with(generation(0, 1, 2, 0), {{"spares", 1.0}}), restore(0, 1, 0),
       with(step(4, 1), {{"section.validation", 2.0}, {"data_wait_s", 1.0}, {"spares", 1.0}}),
       with(step(5, 2), {{"compute_s", 0.5}, {"waiting_s", 0.125}, {"spares", 1.0}})});
  CHECK(run.badput.at("section.validation") == 4);
  CHECK(run.badput.at("data_wait") == 2);
  CHECK(run.goodput() == Approx(4.0 / 10));
  CHECK(run.goodput_with_spares() == Approx(4.0 / 15));
  CHECK(run.mean_step.value_or(stint::run_summary::step_split{}).communication == 0.375);
}

TEST_CASE("the wait to be requeued is lost time") {
  const auto run = stint::summarise({generation(0, 1, 2, 0),
                                     restore(0, 1, 0),
                                     step(1, 1),
                                     {"finish", 1, {{"status", "preempted"}}, 1},
                                     generation(11, 2, 2, 11),
                                     restore(11, 2, 1),
                                     step(12, 2, 2)});
  CHECK(run.badput.at("between_restarts") == 20);
}

TEST_CASE("clocks that differ or jump change nothing") {
  const auto exact = stint::summarise(run_with_a_fault(0));
  CHECK(exact.allocated == 18);
  for (const double skew : {-3600.0, -1.5, 2.0, 86400.0}) {
    const auto skewed = stint::summarise(run_with_a_fault(skew));
    CHECK(skewed.badput == exact.badput);
    CHECK(skewed.productive == exact.productive);
  }
}

TEST_CASE("a restart on a host whose clock is behind loses no step") {
  const auto run =
      stint::summarise({generation(100, 1, 2, 100), restore(100, 1, 0), step(101, 1), step(102, 2),
                        generation(50, 2, 2, 50), restore(50, 2, 2), step(51, 3, 2)});
  CHECK(run.productive == 6);
  CHECK(run.allocated == 6);
}

TEST_CASE("whichever line is torn, the causes sum to the allocation") {
  for (int torn = 0; torn < 8; ++torn) {
    auto events = run_with_a_fault(0);
    events.erase(events.begin() + torn);
    const auto run = stint::summarise(events);
    double total = run.productive;
    for (const auto& [cause, lost] : run.badput) total += lost;
    CHECK(total == Approx(run.allocated));
    CHECK(run.allocated >= 12);
    CHECK(run.allocated <= 18);
  }
}

TEST_CASE("a step that a zombie logs late does not undo its successors' work") {
  const auto run =
      stint::summarise({generation(0, 1, 2, 0), restore(0, 1, 0), step(1, 1), restore(3, 2, 1),
                        step(4, 2, 2), step(5, 3, 2), step(6, 2, 1)});
  CHECK(run.wall_seconds == 5);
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
  {
    stint::event_log successor{dir.store()};
    stint::detail::record_missing(successor, {step(1, 1), step(2, 2), step(3, 3)});
  }
  std::vector<double> steps;
  for (const auto& each : stint::read_events(dir.store()).events)
    steps.push_back(each.number("step"));
  CHECK(steps == std::vector<double>{1, 2, 3});
  stint::event_log{dir.store()}.record(step(4, 2, 2));
  CHECK(stint::detail::last_logged_step(dir.store()) == stint::version{2, 2});
}

TEST_CASE("FLOPs are counted as PaLM counts them") {
  CHECK(stint::flops_per_token({.parameters = 1000, .layers = 2, .width = 8, .context = 4}) ==
        6768);
  // A token meets 400 shared parameters, and a quarter of the experts' 600.
  CHECK(stint::flops_per_token(
            {.parameters = 1000, .expert_parameters = 600, .experts = 8, .experts_per_token = 2}) ==
        6 * 550);
}

TEST_CASE("a peak is known by the GPU's name and the precision, or not at all") {
  CHECK(stint::peak_flops("NVIDIA GB200") == 2.5e15);
  CHECK(stint::peak_flops("NVIDIA B200", stint::precision::fp8) == 4.5e15);
  CHECK(!stint::peak_flops("NVIDIA A100-SXM4-80GB", stint::precision::fp8));
  CHECK(!stint::peak_flops("NVIDIA H100 PCIe"));
}

TEST_CASE("the interval between checkpoints follows their cost and the losses") {
  const auto tuned = [](int losses, double cost) {
    stint::options setup;
    setup.tune_checkpoints = true;
    setup.expected_mtbf = stint::seconds{9989};
    stint::detail::save_schedule schedule{setup};
    schedule.begin_generation(0, losses);
    for (int step = 1; step <= 10; ++step) {
      schedule.note(step, stint::seconds{1}, false, schedule.is_due(step, true));
    }
    schedule.note(11, stint::seconds{1 + cost}, false, false);
    return schedule.every();
  };
  CHECK(tuned(0, 2) == 200);
  CHECK(tuned(3, 2) == 100);
  CHECK(tuned(0, 8) == 400);
}

TEST_CASE("automatic saves come early, then every five minutes, unless they cost too much") {
  const auto saves_of = [](double cost) {
    stint::detail::save_schedule schedule{stint::options{}};
    schedule.begin_generation(0, 0);
    std::vector<int> saves;
    for (int step = 1; step <= 10'000; ++step) {
      const bool overlaps = !saves.empty() && saves.back() == step - 1;
      const bool is_due = schedule.is_due(step, true);
      schedule.note(step, stint::seconds{overlaps ? 1 + cost : 1}, false, is_due);
      if (is_due) saves.push_back(step);
    }
    CHECK(saves.at(0) == 1);
    CHECK(saves.at(1) < 10 + 1.5 * cost);
    return saves.back() - saves.at(saves.size() - 2);
  };
  CHECK(saves_of(0) == 300);
  CHECK(saves_of(4) == 800);
  CHECK(saves_of(600) == 1800);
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
