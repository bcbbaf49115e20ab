#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <memory>
#include <set>

#include <stint/core/detail/random.hpp>
#include <stint/elastic/detail/membership/poll_schedule.hpp>
#include <stint/elastic/detail/membership/rendezvous/records.hpp>
#include <stint/elastic/detail/snapshot/shared_memory_pool.hpp>
#include <stint/health/detail/domain_findings.hpp>
#include <stint/health/detail/monitor/fabric_status.hpp>
#include <stint/job/options.hpp>
#include <stint/launch/detail/child.hpp>
#include <stint/launch/detail/crash_recorder.hpp>
#include <stint/launch/detail/freeze_detector.hpp>
#include <stint/launch/detail/host_share.hpp>
#include <stint/launch/detail/loopback_guard.hpp>
#include <stint/launch/launcher.hpp>
#include <stint/metrics/detail/event_files.hpp>
#include <stint/metrics/event_log.hpp>
#include <stint/metrics/event_queries.hpp>
#include <stint/store/open.hpp>

namespace stint {
namespace detail {

/// The loop behind `launch`. It keeps one process in each of the host's slots, and decides at each
/// exit or signal whether to replace a process, wait, or end the job.
class supervisor {
 public:
  explicit supervisor(launch_options setup)
      : setup_{std::move(setup)},
        job_{options::from_environment(setup_.variables)},
        respawn_{setup_.variables.number<int>("STINT_NO_RESPAWN").value_or(0) == 0} {
    if (setup_.command.empty()) throw config_error{"there is no program to run; name it after --"};
    if (job_.snapshot_memory.empty() || shared_memory_pool::is_lent(job_.snapshot_memory))
      create_snapshot_memory();
    job_.confine.clear();  // Only the program knows its axes.
    job_.validate();
    if (job_.restart_processes && !respawn_) {
      throw config_error{"processes that restart at a fault must be respawned"};
    }
    const int processes = setup_.variables.number<int>("STINT_PROCESSES").value_or(0);
    if (processes > max_processes - job_.spares) {
      throw config_error{
          fmt::format("{} processes and {} spares are more than the limit of {} on one host; start "
                      "a launcher on each host, and give it its share with --processes",
                      processes, job_.spares, max_processes)};
    }
    if (processes < 0 || processes + job_.spares < 1) {
      throw config_error{fmt::format("a launcher cannot start {} processes", processes)};
    }
    run_ = open_store(job_.run_dir, setup_.stores, store_check::writable);
    crashes_ = std::make_unique<crash_recorder>(*run_, setup_.variables);
    setup_.variables.set("STINT_LAUNCH_ID", random_token());
    slots_.resize(static_cast<std::size_t>(processes) + static_cast<std::size_t>(job_.spares));
    setup_.variables.set("STINT_LOCAL_SIZE", std::to_string(slots_.size()));
    if (const auto warning = binding_warning(setup_.variables, std::ssize(slots_)))
      notify(*warning);
    if (processes < job_.ranks && !setup_.variables.text("STINT_ADDRESS")) {
      loopback_.emplace(rendezvous(), job_.join_timeout);
      if (loopback_->finds_other_host()) throw config_error{loopback_guard::advice};
    }
  }

  int run(const sigset_t& signals) {
    for (auto& each : slots_) start(each);
    while (!status_ && (alive() > 0 || any_awaits_fabric())) {
      const timespec pause{1, 0};
      const int signal = ::sigtimedwait(&signals, nullptr, &pause);
      if (signal > 0 && signal != SIGCHLD) on_signal(signal);
      if (stop_deadline_ && clock::now() > *stop_deadline_) {
        exit_message_ = "the processes have not stopped within the hang timeout";
        status_ = exit_status::requeue;
      }
      if (first_claim_ == 0 && turns_.take_turn()) look_for_claim();
      if (loopback_ && loopback_->finds_other_host()) {
        exit_message_ = std::string{"error: "} + loopback_guard::advice;
        status_ = exit_status::bad_input;
      }
      for (auto& each : slots_) {
        if (!status_ && each.process) check(each);
      }
      restart_after_fabric();
      pass_on_crash_notices();
    }
    stop_all(signals);
    crashes_->flush();
    pass_on_crash_notices();
    if (!exit_message_.empty()) notify_once(exit_message_);
    if (complete_ && !stop_deadline_) await_reader(signals);
    return final_status();
  }

 private:
  int final_status() const {
    if (interrupt_ != 0 && !complete_) return 128 + interrupt_;
    if (!status_ && !complete_ && (stop_deadline_ || has_requeued_)) return exit_status::requeue;
    return status_.value_or(complete_ && !failed_after_completion_ ? exit_status::success
                                                                   : last_failure_);
  }

  static constexpr int max_processes = 4096;
  static constexpr seconds grace{5};
  /// The launcher gives up after this many, if the last logged step stays where it is.
  static constexpr std::size_t max_failures_per_process = 5;

  struct slot {
    std::unique_ptr<child> process;
    freeze_detector freezes;
    instant started;
    bool is_replacement = false;
    bool is_frozen = false;
    bool is_on_second_try = false;
    bool awaits_fabric = false;  ///< Its next process starts once the NVLink fabric has recovered.
  };

  /// The processes open this memory through /proc, so it lasts as long as they or the launcher do.
  void create_snapshot_memory() {
    snapshot_memory_ = shared_memory_pool::make_memory();
    if (!snapshot_memory_) throw error{"cannot make memory for snapshots: " + errno_text()};
    job_.snapshot_memory = fmt::format("/proc/{}/fd/{}", ::getpid(), snapshot_memory_.get());
    setup_.variables.set("STINT_SNAPSHOT_MEMORY", job_.snapshot_memory);
  }

  /// Passes a preemption signal on to the processes, and an interrupt as if it were one.
  void on_signal(int signal) {
    const bool is_interrupt = signal == SIGINT || signal == SIGHUP;
    // A terminal that closes sends SIGHUP more than once.
    if (is_interrupt && std::exchange(interrupt_, signal) != 0 && signal == SIGINT) {
      notify_once("stopping at once");
      status_ = 128 + signal;
      return;
    }
    notify_once(
        fmt::format("leaving on SIG{}{}", ::sigabbrev_np(signal),
                    signal == SIGINT ? ", once the last step is safe; a second ends at once" : ""));
    if (!stop_deadline_) stop_deadline_ = deadline_after(job_.hang_timeout + seconds{10});
    signal_all(is_interrupt ? SIGTERM : signal);
  }

  void signal_all(int signal) const {
    for (const auto& each : slots_) {
      if (each.process) each.process->signal(signal);
    }
  }

  std::ptrdiff_t alive() const {
    return std::ranges::count_if(slots_, [](const slot& each) { return each.process != nullptr; });
  }

  bool any_awaits_fabric() const {
    return !complete_ && !stop_deadline_ && std::ranges::any_of(slots_, &slot::awaits_fabric);
  }

  void restart_after_fabric() {
    if (status_ || !any_awaits_fabric() || is_recovering(fabric_status::read())) return;
    for (auto& each : slots_) {
      if (std::exchange(each.awaits_fabric, false)) restart(each);
    }
  }

  /// CUDA cannot start while a GPU probes its NVLink fabric, so a replacement can fail before it
  /// gets to its job's own wait. The probe may have ended since, so any fabric earns a second try.
  bool may_have_failed_for_fabric(slot& place, int status) {
    const bool has_failed = status == exit_status::bad_input || status == exit_status::failure;
    if (!has_failed || !place.is_replacement) return false;
    if (elapsed_since(place.started) >= job_.health.fabric_timeout) return false;
    const auto fabric = fabric_status::read();
    return is_recovering(fabric) || (fabric.state != fabric_status::condition::absent &&
                                     !std::exchange(place.is_on_second_try, true));
  }

  /// Whether the fabric is down, and still within its time to recover.
  bool is_recovering(const fabric_status& status) {
    if (!status.is_down()) {
      fabric_deadline_.reset();
      return false;
    }
    if (!fabric_deadline_) {
      fabric_deadline_ = deadline_after(job_.health.fabric_timeout);
      announce_wait(status);
    }
    return clock::now() < *fabric_deadline_;
  }

  /// Tells the other hosts to wait, so that they do not give up on this host's snapshots.
  void announce_wait(const fabric_status& status) try {
    notify("waiting: " + status.evidence);
    const auto machine = topology::discover(setup_.variables);
    const domain_findings domain{
        rendezvous(),
        {machine.where.nvlink_domain, job_.node.empty() ? machine.name : job_.node, machine.name},
        job_.health.fabric_timeout};
    domain.note(fabric_check);
  } catch (const error& problem) {
    notify_once(std::string{"warning: "} + problem.what());
  }

  void start(slot& place) {
    auto variables = setup_.variables;
    variables.set("STINT_LOCAL_RANK", std::to_string(&place - slots_.data()));
    place.freezes = freeze_detector{};
    variables.set(local_heartbeat::variable, place.freezes.path());
    place.started = clock::now();
    place.process = std::make_unique<child>(setup_.command, std::move(variables), job_.dump_stacks,
                                            output_, errors_);
  }

  void notify(const std::string& notice) {
    errors_.call(std::bind_front(setup_.on_notice, notice));
  }

  void notify_once(const std::string& notice) {
    if (notified_.insert(notice).second) notify(notice);
  }

  void pass_on_crash_notices() {
    for (const auto& each : crashes_->take_notices()) notify_once(each);
  }

  /// A process that asks to be replaced has logged why, and one that is refused must leave the run
  /// as it was.
  void record_crash(const child_exit& end, int pid) {
    if (end.status == exit_status::replace_me || end.status == exit_status::bad_input) return;
    crashes_->record({end, pid},
                     [run = *run_, claim = first_claim_] { return are_records_gone(run, claim); });
  }

  /// Kills a process that the job has left behind, so that it is replaced like any that dies.
  void kill_if_frozen(slot& place) {
    if (!respawn_ || complete_) return;
    const auto silence = place.freezes.check([this]() -> std::string {
      try {
        return generation_records{rendezvous()}.sign_of_life();
      } catch (const error&) {
        return {};
      }
    });
    if (!silence) return;
    notify(fmt::format("process {} has been frozen for {:.0f} s, and is killed",
                       place.process->pid(), silence->count()));
    place.is_frozen = true;
    place.process->signal(SIGKILL);
  }

  void check(slot& place) {
    auto end = place.process->poll(stop_deadline_.has_value());
    if (!end) return kill_if_frozen(place);
    end->was_frozen = std::exchange(place.is_frozen, false);
    const int pid = std::exchange(place.process, nullptr)->pid();
    if (end->succeeded()) {
      // Status 0 means that the job is complete. A stopped process must run to learn that.
      complete_ = true;
      return signal_all(SIGCONT);
    }
    if (end->status == exit_status::requeue) {
      has_requeued_ = true;
      if (exit_message_.empty() || end->message.starts_with("preempted after"))
        exit_message_ = end->message;
      return;
    }
    if (stop_deadline_ && end->status == exit_status::replace_me) return;

    record_crash(*end, pid);
    const bool bad_input = end->status == exit_status::bad_input;
    last_failure_ = bad_input ? exit_status::bad_input : exit_status::failure;
    failed_after_completion_ = failed_after_completion_ || (complete_ && end->signal == 0);
    const auto notice = describe(*end, pid);
    if (may_have_failed_for_fabric(place, end->status)) {
      place.awaits_fabric = true;
      return notify_once(notice);
    }
    // Input that only a replacement finds bad, such as a deleted file, must not cost the job,
    // unless all its processes are replacements.
    const bool is_newcomer = place.is_replacement && !job_.restart_processes;
    const bool ends_job = end->status == exit_status::give_up ||
                          (bad_input && (!is_newcomer || (alive() == 0 && !any_awaits_fabric())));
    if (ends_job && !complete_) {
      status_ = last_failure_;
      exit_message_ = notice;
      return;
    }
    notify_once(notice);
    if (!complete_ && !bad_input && respawn_ && !stop_deadline_) replace(place, notice, pid);
  }

  std::string describe(const child_exit& end, int pid) const {
    if (!end.message.empty()) return "error: " + end.message;
    if (end.signal != 0) return fmt::format("process {} was killed by signal {}", pid, end.signal);
    return fmt::format("{} exited with status {}", setup_.command[0], end.status);
  }

  /// The cause in that process's `fatal` event, if it logged one before it asked to be replaced.
  std::string fatal_cause_of(int pid) const try {
    const auto cause = logged_fatal_cause(*run_, furthest_.generation, pid);
    return cause ? ": " + *cause : "";
  } catch (const error&) {
    return {};
  }

  void replace(slot& place, const std::string& failure, int pid) {
    if (are_records_gone(*run_, first_claim_))
      return notify_once("the run's records have been deleted, so no process is replaced");
    if (const auto now = progress()) {
      furthest_ = *now;
      failures_ = 0;
      fabric_deadline_.reset();
    }
    if (failures_ == 0) first_failure_ = {failure, pid};
    if (++failures_ > max_failures_per_process * slots_.size()) {
      exit_message_ = fmt::format(
          "giving up: {} processes have failed without a step of progress. The first: {}{}",
          failures_, first_failure_.first, fatal_cause_of(first_failure_.second));
      status_ = exit_status::failure;
      return;
    }
    place.is_on_second_try = false;
    restart(place);
  }

  void restart(slot& place) {
    place.is_replacement = true;
    try {
      start(place);
    } catch (const error& problem) {
      notify_once(std::string{"error: "} + problem.what());
    }
  }

  void look_for_claim() try {
    if (job_.rendezvous.empty()) first_claim_ = generation_records{*run_}.newest_claim();
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): the next turn looks again.
  }

  /// Whether the generation records were deleted. A replacement would then start a second run.
  static bool are_records_gone(const any_store& run, std::int64_t first_claim) try {
    return first_claim != 0 && generation_records{run}.are_gone_since(first_claim);
  } catch (const error&) {
    return false;
  }

  /// The job's step, if it has got further. The coordinator's beat shows that in one request, but
  /// lags. The event log is exact, but grows with the run, so it is read only once more processes
  /// have failed than one event explains.
  std::optional<version> progress() {
    // A generation's first beat still has the step from before a rollback.
    const auto beat = step_of_beat();
    if (beat.step > furthest_.step && beat.generation > after_rollback_) return beat;
    if (failures_ < slots_.size()) return std::nullopt;
    const auto now = logged_step();
    return now.step > furthest_.step || follows_new_rollback(now) ? std::optional{now}
                                                                  : std::nullopt;
  }

  const any_store& rendezvous() {
    if (!rendezvous_)
      rendezvous_ = job_.rendezvous.empty() ? *run_ : open_store(job_.rendezvous, setup_.stores);
    return *rendezvous_;
  }

  version step_of_beat() try {
    return generation_records{rendezvous()}.step_of_last_beat();
  } catch (const error&) {
    return {};
  }

  /// Steps that are repeated after a rollback count as progress. A rollback ends its generation, so
  /// its event lies at the end of its writer's file.
  bool follows_new_rollback(version logged) try {
    bool is_found = false;
    for_each_recent_event(*run_, after_rollback_, [&](const event& entry) {
      is_found = is_found || (is_rollback(entry) && entry.generation >= after_rollback_ &&
                              entry.generation < logged.generation);
    });
    if (is_found) after_rollback_ = logged.generation;
    return is_found;
  } catch (const error&) {
    return false;
  }

  version logged_step() const try {
    return last_logged_step(*run_).value_or(version{});
  } catch (const error&) {
    return {};
  }

  /// Waits until the output is written, since it may be the job's result. A signal ends the wait.
  void await_reader(const sigset_t& signals) const {
    while (!output_.drain(seconds{0.1}) || !errors_.drain(seconds{0.1})) {
      const timespec at_once{};
      const int signal = ::sigtimedwait(&signals, nullptr, &at_once);
      if (signal > 0 && signal != SIGCHLD) return;
    }
  }

  void stop_all(const sigset_t& signals) {
    signal_all(SIGINT);
    for (const auto deadline = deadline_after(grace); clock::now() < deadline;) {
      for (auto& each : slots_) {
        if (each.process && each.process->poll()) each.process.reset();
      }
      if (alive() == 0) break;
      const timespec pause{0, 100'000'000};
      ::sigtimedwait(&signals, nullptr, &pause);
    }
    slots_.clear();
  }

  launch_options setup_;
  options job_;
  bool respawn_;
  poll_schedule turns_{job_, random_bits()};
  std::optional<any_store> run_;
  std::optional<any_store> rendezvous_;
  std::unique_ptr<crash_recorder> crashes_;
  std::optional<loopback_guard> loopback_;
  unique_fd snapshot_memory_;
  output_queue output_{STDOUT_FILENO};
  output_queue errors_{STDERR_FILENO};
  std::vector<slot> slots_;
  std::set<std::string> notified_;
  std::int64_t first_claim_ = 0;     ///< That this launcher has seen in the run directory.
  version furthest_;                 ///< The job's step, when there last was progress.
  std::int64_t after_rollback_ = 0;  ///< A generation that has stepped since the last one known.
  std::size_t failures_ = 0;
  std::pair<std::string, int> first_failure_;
  std::optional<instant> stop_deadline_;
  std::optional<instant> fabric_deadline_;
  int interrupt_ = 0;  ///< SIGINT or SIGHUP, once one has come.
  bool has_requeued_ = false;
  bool complete_ = false;
  bool failed_after_completion_ = false;
  int last_failure_ = exit_status::failure;
  std::optional<int> status_;
  /// Why the job ends. It comes after all that the processes still print.
  std::string exit_message_;
};

}  // namespace detail

int launch(const launch_options& setup) {
  detail::occupy_standard_descriptors();
  sigset_t signals;
  sigset_t previous;
  sigemptyset(&signals);
  for (const int each : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2}) {
    // An ignored SIGHUP is nohup's doing. An ignored SIGCHLD would discard the children's statuses.
    struct sigaction current{};
    ::sigaction(each, nullptr, &current);
    if (each == SIGCHLD && current.sa_handler == SIG_IGN) std::signal(SIGCHLD, SIG_DFL);
    if (each != SIGHUP || current.sa_handler != SIG_IGN) sigaddset(&signals, each);
  }
  ::pthread_sigmask(SIG_BLOCK, &signals, &previous);
  const detail::scope_exit unblock{[&] { ::pthread_sigmask(SIG_SETMASK, &previous, nullptr); }};
  auto local = setup;
  local.variables = detail::with_host_share(setup.variables);
  return detail::supervisor{std::move(local)}.run(signals);
}

}  // namespace stint
