#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <stint/control/detail/command.hpp>
#include <stint/control/detail/time_limit.hpp>
#include <stint/control/preemption_options.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/recovery/restore_attempt.hpp>
#include <stint/elastic/detail/step_durations.hpp>
#include <stint/health/detail/interfaces.hpp>
#include <stint/health/detail/quarantine.hpp>

// Lets ranks go when they have to, with nothing lost.
namespace stint::detail {

/// Receives the scheduler's and the terminal's notices to this process. Any thread may call.
class preemption {
 public:
  preemption(const preemption_options& setup, bool has_launcher) {
    if (!setup.handle_signals) return;
    owner() = ::getpid();
    std::vector<int> signals{SIGTERM, SIGUSR1, SIGUSR2};
    // A launcher turns an interrupt into SIGTERM, and sends SIGINT only to end the process at once.
    if (!has_launcher) signals.insert(signals.end(), {SIGINT, SIGHUP});
    for (const int each : signals) {
      struct sigaction action{};
      if (::sigaction(each, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
      action.sa_sigaction = on_signal;
      action.sa_flags =
          static_cast<int>(SA_SIGINFO | SA_RESTART | (each == SIGINT ? SA_RESETHAND : 0));
      ::sigaction(each, &action, nullptr);
      handled_.push_back(each);
    }
  }

  preemption(const preemption&) = delete;
  preemption& operator=(const preemption&) = delete;

  ~preemption() {
    for (const int each : handled_) {
      std::signal(each, SIG_DFL);
      flag_of(each) = false;
    }
  }

  void stop_job() { is_asked_ = true; }

  /// Whether this process has to go, and perhaps all others too.
  static bool must_leave() { return flag_of(SIGTERM); }

  /// Whether the whole job has to.
  bool must_stop() const { return is_asked_ || flag_of(SIGUSR1); }

 private:
  /// A forked worker inherits the handler. It dies of a signal from within its process group, as it
  /// would without stint. A notice from outside it leaves to the trainer, which needs it for a last
  /// step.
  static void on_signal(int number, siginfo_t* origin, void* /*context*/) {
    if (::getpid() == owner()) {
      flag_of(number) = true;
    } else if (origin->si_pid != 0 && ::getpgid(origin->si_pid) == ::getpgrp()) {
      std::signal(number, SIG_DFL);
      std::raise(number);
    }
  }

  // A handler can reach nothing but statics.

  static std::atomic<pid_t>& owner() {
    static constinit std::atomic<pid_t> process = 0;
    return process;
  }

  static std::atomic<bool>& flag_of(int signal) {
    static constinit std::atomic<bool> leave = false;
    static constinit std::atomic<bool> stop = false;
    return signal == SIGUSR1 || signal == SIGUSR2 ? stop : leave;
  }

  std::atomic<bool> is_asked_ = false;
  std::vector<int> handled_;
};

/// Lets ranks go that the scheduler, a finding or a quarantine has told to, with nothing lost.
/// Every job has it.
class drain_component final : public builtin_component {
 public:
  static constexpr auto name = "drain";

  drain_component(job_context& job, const preemption* notices, const preemption_options& setup)
      : job_{&job}, notices_{notices}, limit_{setup} {}

  /// This process may hold the only copy of some state, so it gives a regrouping time to come
  /// first.
  void while_joining(const join_attempt& join) override {
    if (join.last_generation > 0 && elapsed_since(join.begun) < 2 * job_->rules.heartbeat_timeout)
      return;
    if (preemption::must_leave() || notices_->must_stop() || limit_.is_reached()) {
      if (auto* checkpoints = job_->saves.checkpoints) checkpoints->await_writes();
      throw preempted{"preempted while waiting for a rank"};
    }
    const auto* health = job_->find<health_service>();
    if (health != nullptr && health->verdict() != remedy::ignore)
      job_->fatal->leave(join.last_generation, health->cause());
  }

  void before_restore(restore_attempt& restore) override {
    health_ = job_->find<health_service>();
    if (std::ranges::count(restore.markers, quarantine::marker_of(job_->self.node)) > 0) {
      job_->fatal->leave(restore.gen.number(), evicted);
    }
  }

  void before_vote(generation_context& gen, const step_report& /*report*/,
                   step_vote& mine) override {
    const bool is_coordinator = gen.ranks().is_coordinator();
    if (is_coordinator || !limit_.may_change())
      is_out_of_time_ = limit_.is_reached(steps_.longest());
    if (is_coordinator) limit_.follow();
    if (job_->is_stopping() || own_reason() == reason::none) return;
    mine.raise(is_wanted);
    mine.raise(save_policy::may_depart);
  }

  void after_update(generation_context& context, const committed_step& step) override {
    auto& gen = generation_state::of(context);
    if (gen.steps_made > 1) steps_.note(step.duration);
    if (!step.vote.is_raised(is_wanted) || job_->is_stopping()) return;
    const auto section = gen.saving_section("a departure");
    drain(gen, step.vote);
  }

  void finish(generation_context& gen) override {
    if (job_->stopping != stop_reason::preempted) return;
    from_coordinator(gen.ranks(), "the preemption",
                     [&] { return job_->markers.add(preemption_marker(gen.number())); });
  }

 private:
  enum class reason : std::uint8_t {
    none,
    undecided,
    restart,
    evict_host,
    told_to_leave,
    stop_job
  };

  static constexpr const char* is_wanted = "stint: a rank has to leave";
  static constexpr const char* evicted = "its host has been evicted";
  /// A scheduler's signals reach the hosts one after another.
  static constexpr seconds signal_skew{0.5};

  reason own_reason() const {
    if (notices_->must_stop() || is_out_of_time_) return reason::stop_job;
    if (preemption::must_leave()) return reason::told_to_leave;
    const auto verdict = health_ != nullptr ? health_->verdict() : remedy::ignore;
    if (verdict == remedy::evict) return reason::evict_host;
    return verdict == remedy::restart ? reason::restart : reason::none;
  }

  /// Collective. If only some have been told to leave, the others wait a moment for the same news.
  /// A rank gets `stop_job` if any has it, and `evict_host` if any on its host has.
  reason agree_on_reason(control_group& ranks) const {
    for (const auto deadline = deadline_after(signal_skew);;
         std::this_thread::sleep_for(signal_skew / 50)) {
      const auto mine = own_reason();
      const auto said = mine == reason::none && clock::now() < deadline ? reason::undecided : mine;
      const auto& host = job_->self.host();
      const auto all = ranks.distinct("why ranks leave",
                                      std::pair{said, mine == reason::evict_host ? host : ""});
      const auto has = [&](reason why, const std::string& where = {}) {
        return std::ranges::count(all, std::pair{why, where}) > 0;
      };
      if (has(reason::stop_job)) return reason::stop_job;
      if (has(reason::told_to_leave) && has(reason::undecided)) continue;
      return has(reason::evict_host, host) ? std::max(mine, reason::evict_host) : mine;
    }
  }

  /// Collective. Afterwards the job is stopping, or else the generation has ended and those who had
  /// to leave with it.
  void drain(generation_state& gen, const step_vote& vote) const {
    auto& ranks = gen.ranks();
    const auto mine = agree_on_reason(ranks);
    const auto announce = [&](const char* what, const std::string& cause) {
      gen.announce({what, 0, {{"step", gen.step()}, {"cause", cause}}});
    };
    if (ranks.all("no rank comes back", mine >= reason::evict_host)) {
      job_->stop(stop_reason::preempted);
      return announce("preemption", mine == reason::stop_job
                                        ? "it was told to stop, or its time is nearly up"
                                        : "all ranks have to leave");
    }

    using process_name = std::optional<std::pair<std::string, int>>;
    const auto self =
        mine != reason::none ? process_name{{job_->self.host(), ::getpid()}} : std::nullopt;
    std::set<std::string> hosts;
    bool does_any_stay = false;
    for (const auto& leaver : ranks.distinct("who leaves", self)) {
      does_any_stay = does_any_stay || !leaver;
      if (!leaver) continue;
      hosts.insert(leaver->first);
      job_->events->expect_departure(*leaver);
    }
    announce("departure", "ranks leave " + name_some({hosts.begin(), hosts.end()}, 16));
    job_->saves.prepare_for({hosts.size(), does_any_stay, gen.is_state_replicated()}, gen, vote);
    job_->events->flush();
    gen.link->end_in_order(self.has_value());
    if (!self) return;
    std::string cause = health_ != nullptr ? health_->cause() : "";
    if (mine == reason::told_to_leave) cause = "it has been told to leave";
    job_->fatal->leave(gen.number(), cause.empty() ? evicted : cause);
  }

  job_context* job_;
  const preemption* notices_;
  const health_service* health_ = nullptr;
  step_durations steps_;
  time_limit limit_;
  bool is_out_of_time_ = false;
};

}  // namespace stint::detail
