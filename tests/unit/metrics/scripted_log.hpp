#pragma once

#include <stint/metrics/detail/event_files.hpp>

#include "support.hpp"

namespace test {

using event_fields = std::map<std::string, stint::event::value>;

/// The log of a job that wants four ranks, two on each of the hosts `a` and `b`. Rank n has the pid
/// 10 + n.
class scripted_log {
 public:
  /// A step's parts, as the ranks' own times give them.
  struct step_times {
    double compute = 0.8;
    double waiting = 0.02;
    double communication = 0.18;
  };

  scripted_log() { regroup(4, 0, "initial values"); }

  void log(const char* name, event_fields fields = {}) {
    events.push_back({name, generation, std::move(fields), now});
  }

  /// It takes one second to form the generation, and one to restore.
  void regroup(int ranks, std::int64_t from, const char* source = "peers") {
    std::vector<stint::member> members;
    members.reserve(static_cast<std::size_t>(ranks));
    for (int rank = 0; rank < ranks; ++rank) members.push_back(member(rank));
    ++generation;
    now += 1;
    log("generation", {{"members", members}, {"wanted", 4.0}, {"started", 1000.0}});
    now += 1;
    log("restore", {{"step", step = from},
                    {"ranks", std::int64_t{ranks}},
                    {"wanted", 4.0},
                    {"source", source},
                    {"peak_flops", 1.0}});
  }

  /// It takes half a second to detect.
  void lose(int rank) {
    now += 0.5;
    log("fault", {{"cause", "process died"}, {"culprits", std::vector{member(rank)}}});
  }

  void train(int steps, const step_times& times, const event_fields& more = {}) {
    for (int i = 0; i < steps; ++i) {
      auto fields = more;
      fields.insert({{"step", ++step}, {"compute_s", times.compute}, {"waiting_s", times.waiting}});
      now += times.compute + times.waiting + times.communication;
      log("step", std::move(fields));
    }
  }

  /// Steps of one second.
  void train(int steps) { train(steps, step_times{}); }

  static stint::member member(int rank) { return {rank, rank < 2 ? "a" : "b", 10 + rank}; }

  static event_fields slowest(int rank) {
    return {{"slowest_rank", std::int64_t{rank}}, {"slowest_host", member(rank).host}};
  }

  stint::run_summary summary() const { return stint::summarise(events); }

  /// Writes the events that are new, and gives the store.
  stint::any_store store() {
    std::string lines;
    for (; stored_ < events.size(); ++stored_) lines += stint::detail::event_line(events[stored_]);
    pages_.add(folder_.store(), "events/00000001-a", lines);
    return folder_.store();
  }

  std::vector<stint::event> events;
  std::int64_t generation = 0;
  std::int64_t step = 0;
  double now = 1000;

 private:
  scratch_dir folder_;
  stint::detail::appended_pages pages_;
  std::size_t stored_ = 0;
};

}  // namespace test
