// Reading a long event log: as a stream, and from the summary that the job keeps.
#include <random>

#include <stint/metrics/detail/event_files.hpp>
#include <stint/store/encrypted.hpp>

#include "support.hpp"

using stint::event;
using stint::seconds;
using stint::detail::bytes_of;
using stint::detail::update_summary;

namespace {

/// A real directory that counts what is read from it.
struct counting_store : stint::directory_store {
  struct counts {
    std::size_t requests = 0;
    std::size_t bytes = 0;
    std::size_t log_bytes = 0;
  };

  std::shared_ptr<counts> seen = std::make_shared<counts>();

  std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                  std::span<std::byte> into) const {
    const auto got = directory_store::read(key, offset, into);
    ++seen->requests;
    seen->bytes += got.value_or(0);
    if (key.starts_with("events/")) seen->log_bytes += got.value_or(0);
    return got;
  }

  counts cost_of(const std::function<void()>& action) const {
    *seen = {};
    action();
    return *seen;
  }
};

/// Writes the log of a run of two ranks, whose steps take about a second.
class scripted_run {
 public:
  explicit scripted_run(stint::any_store run) : run_{std::move(run)} {}

  /// A new coordinator, whose clock is ahead of the last one's by `skew`, resumes from that step.
  void restore(std::int64_t from, double skew = 0) {
    const bool is_first = generation_ == 0;
    const double since_previous = now_ + 3 - restored_;
    now_ += 1 + skew;
    if (!is_first) log("fault", {{"culprits", std::vector<stint::member>{{0, "a", 1}}}});
    ++generation_;
    now_ += 1;
    log("generation", {{"members", std::vector<stint::member>{{0, "a", 1}, {1, "b", 2}}},
                       {"wanted", 2.0},
                       {"host", std::to_string(generation_)}});
    restored_ = now_ += 1;
    log("restore", {{"step", step = from}, {"ranks", 2.0}, {"peak_flops", 10.0}});
    if (is_first) return flush();
    waiting_.back().fields["previous"] = generation_ - 1;
    waiting_.back().fields["since_previous_s"] = since_previous;
    flush();
  }

  /// It saves at each hundredth step.
  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      now_ += 1 + static_cast<double>(++step % 7) / 8;
      log("step", {{"step", step},
                   {"elapsed_s", now_ - restored_},
                   {"loss", 1 / static_cast<double>(step)},
                   {"flops", 10.0},
                   {"blocked_s", 0.125}});
      if (step % 100 != 0) continue;
      for (const auto* status : {"staged", "durable"})
        log("checkpoint", {{"step", step}, {"status", status}});
    }
    flush();
  }

  /// From another process, `ago` seconds before the coordinator's last event.
  void log_apart(const char* name, std::map<std::string, event::value> fields, double ago = 0) {
    stint::event_log{run_}.record({name, generation_, std::move(fields), now_ + 0.25 - ago});
  }

  std::int64_t step = 0;

 private:
  void log(const char* name, std::map<std::string, event::value> fields) {
    waiting_.push_back({name, generation_, std::move(fields), now_});
  }

  void flush() {
    std::string lines;
    for (const auto& each : std::exchange(waiting_, {})) lines += stint::detail::event_line(each);
    pages_.add(run_, fmt::format("events/{0:08}-{0}", generation_), lines);
  }

  stint::any_store run_;
  stint::detail::appended_pages pages_;
  std::vector<event> waiting_;
  std::int64_t generation_ = 0;
  double now_ = 1000;
  double restored_ = 0;
};

void check_same(const stint::run_summary& found, const stint::run_summary& expected) {
  CHECK(found.allocated == expected.allocated);
  CHECK(found.productive == expected.productive);
  CHECK(found.badput == expected.badput);
  CHECK(found.mfu == expected.mfu);
  CHECK(found.steps == expected.steps);
  CHECK(found.repeated_steps == expected.repeated_steps);
  CHECK(found.faults == expected.faults);
  CHECK(found.checkpoints == expected.checkpoints);
}

/// The summary, the stream and the events in memory all give one answer.
void check_readings_agree(const stint::any_store& run) {
  const auto quick = stint::read_progress(run);
  auto whole = stint::replay_run(run);
  check_same(whole.summary, stint::summarise(stint::read_events(run).events));
  check_same(quick.summary, whole.summary);
  std::erase_if(whole.values,
                [](const auto& each) { return each.first != "loss" && each.first != "step_s"; });
  CHECK(quick.values == whole.values);
  CHECK(quick.checkpoint_step == whole.checkpoint_step);
  CHECK(quick.last_incidents == whole.last_incidents);
  CHECK(quick.wanted_ranks == whole.wanted_ranks);
  CHECK(quick.last_step.value_or(event{.time = 0}).time ==
        whole.last_step.value_or(event{.time = 0}).time);
}

struct summarised_run {
  explicit summarised_run(int steps = 1000) {
    script.restore(0);
    script.train(steps);
    update_summary(store, {});
  }

  counting_store::counts cost_of_status() const {
    return store.cost_of([&] { stint::read_progress(store); });
  }

  test::scratch_dir dir;
  counting_store store{dir.store()};
  scripted_run script{store};
};

}  // namespace

TEST_SUITE_BEGIN("old_run");

TEST_CASE("the status of a log ten times as long reads no more of it") {
  const auto cost_after = [](int steps) {
    summarised_run run{steps};
    run.script.train(50);
    CHECK(stint::read_progress(run.store).summary.steps == steps + 50);
    return std::pair{run.cost_of_status(),
                     run.store.cost_of([&] { update_summary(run.store, {}); })};
  };
  const auto [young, young_update] = cost_after(1000);
  const auto [old, old_update] = cost_after(10'000);
  for (const auto& cost : {old, old_update}) {
    CHECK(cost.requests == young.requests);
    CHECK(cost.log_bytes < 2 * 50 * 160);  // Two passes over fifty lines.
    CHECK(cost.bytes < 100'000);
  }
}

TEST_CASE("files that have stopped growing are no longer read, and new ones are") {
  summarised_run run;
  const auto alone = run.cost_of_status().requests;
  for (int i = 0; i < 20; ++i) run.script.log_apart("admission", {});
  update_summary(run.store, seconds{60});
  update_summary(run.store, seconds{60});
  CHECK(run.cost_of_status().requests == alone + 20);
  update_summary(run.store, seconds{60});
  CHECK(run.cost_of_status().requests == alone);

  // The coordinator has been as silent, since its step is slow.
  run.script.train(1);
  run.script.log_apart("warning", {{"cause", "from a slow clock"}}, 500);
  const auto now = stint::read_progress(run.store);
  CHECK(now.summary.steps == 1001);
  CHECK(now.last_incidents == std::vector<std::string>{"warning: from a slow clock"});
  CHECK(run.cost_of_status().log_bytes < 1000);
}

TEST_CASE("a summary follows the run back to a snapshot or a recent checkpoint") {
  for (const std::int64_t to : {970, 300}) {
    summarised_run run;
    run.script.restore(to);
    const auto now = stint::read_progress(run.store);
    CHECK(now.summary.repeated_steps == 1000 - to);
    CHECK(now.values.at("loss") == 1 / static_cast<double>(to));
    CHECK(now.checkpoint_step == to / 100 * 100);
    CHECK(run.cost_of_status().log_bytes < 2000);
    check_readings_agree(run.store);
  }
}

TEST_CASE("a summary that the log contradicts is passed over, and then made again") {
  summarised_run run;
  const auto summary = run.dir.path("events-summary");
  SUBCASE("it is missing") { std::filesystem::remove(summary); }
  SUBCASE("it is altered") { test::flip_byte(summary, std::filesystem::file_size(summary) / 2); }
  SUBCASE("it is cut short") { std::filesystem::resize_file(summary, 100); }
  SUBCASE("the run goes back to a forgotten step") { run.script.restore(333); }
  SUBCASE("an event comes late") { run.script.log_apart("fault", {}, 500); }
  SUBCASE("the log is another run's") {
    run.store.remove("events");
    run.script = scripted_run{run.store};
    run.script.restore(0);
    run.script.train(500);
  }
  check_readings_agree(run.store);
  CHECK(run.cost_of_status().log_bytes > 50'000);
  run.script.train(20);
  update_summary(run.store, {});
  check_readings_agree(run.store);
  CHECK(run.cost_of_status().log_bytes < 10);
}

TEST_CASE("a line that was half written at an update counts once it is whole") {
  summarised_run run;
  const auto line = stint::detail::event_line({"warning", 1, {{"cause", "torn"}}, 9000});
  run.store.append("events/own.jsonl", bytes_of(line.substr(0, 30)));
  update_summary(run.store, seconds{1e6});
  update_summary(run.store, seconds{1e6});
  CHECK(stint::replay_run(run.store).first_unreadable == run.dir.path("events/own.jsonl") + ":1");
  run.store.append("events/own.jsonl", bytes_of(line.substr(30)));
  CHECK(stint::read_progress(run.store).last_incidents ==
        std::vector<std::string>{"warning: torn"});
}

TEST_CASE("whatever befalls a run, and whenever it is summarised, all readings agree") {
  for (unsigned seed = 0; seed < 6; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    const auto below = [&](std::int64_t limit) {
      return static_cast<int>(random() % static_cast<std::uint64_t>(limit));
    };
    summarised_run run{below(300)};
    auto& script = run.script;
    for (int turn = 0; turn < 12; ++turn) {
      const std::int64_t saved = std::int64_t{100} * below(script.step / 100 + 1);
      const int kind = below(6);
      if (kind == 0) {
        script.log_apart("command", {{"name", "rollback"}, {"step", saved}});
        check_readings_agree(run.store);
      }
      if (kind <= 1) script.restore(saved, 3600 * (below(3) - 1));
      if (kind == 2) script.restore(below(script.step + 1));
      if (kind == 3) script.log_apart("warning", {{"cause", std::to_string(turn)}}, below(400));
      if (kind == 4) script.log_apart("step", {{"step", script.step}});
      script.train(below(3) * below(150));
      if (below(2) == 0) update_summary(run.store, seconds{60});
      if (turn % 3 == 2) check_readings_agree(run.store);
    }
  }
}

TEST_CASE("the summary of an encrypted log is encrypted") {
  const test::scratch_dir dir;
  std::ofstream{dir.path("key")} << std::string(64, 'a');
  const counting_store disk{dir.store("run")};
  const stint::encrypted_store run{disk, stint::wrapping_key::from_file(dir.path("key"))};
  scripted_run script{run};
  script.restore(0);
  script.train(300);
  update_summary(run, {});
  script.train(10);
  check_readings_agree(run);
  CHECK(stint::detail::read_text(run, "events-summary").value_or("").starts_with("stint summary"));
  CHECK(stint::detail::read_text(disk, "events-summary").value_or("").starts_with("stintenc"));
  test::flip_byte(dir.path("run/events-summary"), 500);
  check_readings_agree(run);
}

TEST_CASE("a log in a directory is cut into pages, which are read as one") {
  const test::scratch_dir dir;
  stint::detail::appended_pages pages;
  const auto add = [&](double time, std::size_t bytes) {
    const event entry{"step", 1, {{"step", time}, {"padding", std::string(bytes, 'x')}}, time};
    pages.add(dir.store(), "events/00000001-a", stint::detail::event_line(entry));
  };
  add(1, stint::detail::appended_pages::page_bytes);
  add(2, 0);
  add(3, 0);
  pages.end_page();
  add(4, 0);
  CHECK(dir.store().list("events").size() == 3);
  std::vector<double> times;
  stint::replay_run(dir.store(),
                    {.on_event = [&](const event& each) { times.push_back(each.time); }});
  CHECK(times == std::vector<double>{1, 2, 3, 4});
}

TEST_CASE("the last step and a fatal cause are found without reading every file") {
  const test::scratch_dir dir;
  const counting_store run{dir.store()};
  const auto cost_of_last_step = [&] {
    return run.cost_of([&] { stint::detail::last_logged_step(run); }).requests;
  };
  stint::event_log{run}.record({"fatal", 0, {{"pid", 7.0}, {"cause", "before joining"}}});
  CHECK(cost_of_last_step() == 0);
  scripted_run script{run};
  for (int i = 0; i < 50; ++i) {
    script.restore(script.step);
    script.train(1);
  }
  CHECK(cost_of_last_step() == 1);
  const auto cost = run.cost_of(
      [&] { CHECK(stint::detail::logged_fatal_cause(run, 50, 7) == "before joining"); });
  CHECK(cost.requests < 20);
}

TEST_CASE("the quick parser takes no line otherwise than the JSON library does") {
  const auto line = stint::detail::event_line(
      {"fault",
       12,
       {{"a", -1.25e-7}, {"b", std::int64_t{-10}}, {"c", std::vector<stint::member>{{1, "h", 20}}}},
       10.5});
  REQUIRE(stint::detail::plain_line_parser{line}.parse());
  const auto compare = [](const std::string& text) {
    const auto quick = stint::detail::plain_line_parser{text}.parse();
    if (!quick) return;
    CAPTURE(text);
    const auto general = stint::detail::parse_event(" " + text);
    CHECK(stint::detail::event_line(*quick) ==
          stint::detail::event_line(general.value_or(event{})));
  };
  for (std::size_t at = 0; at < line.size(); ++at) {
    compare(line.substr(0, at));
    compare(std::string{line}.erase(at, 1));
    for (const auto* other : {"0", ".", "e", "-", "+", "\"", "\\", ",", "}", "]", "\t", "\xff",
                              "inf", "e999", "99999999999999999999"}) {
      compare(std::string{line}.replace(at, 1, other));
      compare(std::string{line}.insert(at, other));
    }
  }
}

TEST_SUITE_END();
