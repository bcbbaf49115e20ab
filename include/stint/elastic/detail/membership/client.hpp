#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include <stint/elastic/detail/membership/member_link.hpp>
#include <stint/elastic/detail/membership/runtime.hpp>

namespace stint::detail {

/// The membership protocol as a job uses it: it runs on threads of its own, and the training thread
/// makes blocking calls. The protocol's deadlines bound them all.
class membership_client final : control_threads, public protocol_runtime {
 public:
  struct listeners {
    event_sink on_event;
    /// Called on the protocol's thread, if this process has to be replaced.
    std::function<void(std::int64_t generation, const std::string& cause)> on_eviction;
    /// Called on the training thread, while that waits and its state stands still, if too few ranks
    /// are left to go on.
    std::function<void(const save_request&)> on_save_request;
    /// Likewise, and once, if a generation has had no successor for a heartbeat timeout. The thread
    /// may be waiting for that, or for the outcome of a vote that only a successor can decide.
    std::function<void(std::int64_t generation)> on_overdue{};
    /// Called now and then, and may throw, while it waits for such a vote of a generation that
    /// ended at that time.
    std::function<void(std::int64_t generation, instant ended)> while_undecided{};
  };

  membership_client(setup from, listeners to)
      : protocol_runtime{*this, std::move(from)}, to_{std::move(to)} {}

  membership_client(const membership_client&) = delete;
  membership_client& operator=(const membership_client&) = delete;
  ~membership_client() override { network.stop(); }

  /// Waits for a live generation after `previous`. Nothing once the job is complete. Until the
  /// first call the others do not know of this process, so its start-up cannot hold them up.
  /// `now_and_then` is called while it waits, and may throw.
  std::optional<generation_view> await_generation(std::int64_t previous,
                                                  const std::function<void()>& now_and_then = {}) {
    if (!std::exchange(started_, true)) {
      start();
      network.start("stint-control");
    }
    post([](protocol& machine) { machine.set_joining(true); });
    const scope_exit joined{[&] { post([](protocol& machine) { machine.set_joining(false); }); }};
    const auto lock = await([&] { return finished_ || (latest() > previous && latest() > ended_); },
                            now_and_then);
    return finished_ ? std::nullopt : current_;
  }

  /// Everybody's answers. Throws `regroup` only once it is certain that no survivor gets them.
  vote_set round(std::int64_t generation, round_kind kind, vote_set answer) {
    post([generation, kind, answer = std::move(answer)](protocol& machine) {
      machine.vote(generation, kind, answer);
    });
    const auto if_ended = [&] {
      std::unique_lock lock{mutex_};
      const auto when = generation <= ended_ ? std::optional{ended_at_} : std::nullopt;
      lock.unlock();
      if (when && to_.while_undecided) to_.while_undecided(generation, *when);
    };
    const auto lock = await([&] { return has_outcome_ || finished_; }, if_ended);
    if (!std::exchange(has_outcome_, false) || !outcome_) throw regroup{end_.cause};
    return std::move(*outcome_);
  }

  void await_end(std::int64_t generation) {
    await([&] { return generation <= ended_ || finished_; });
  }

  void await_finish() {
    await([&] { return finished_; });
  }

  /// Also throws what has ended this process's membership, if anything has.
  void throw_if_ended(std::int64_t generation) {
    const auto lock = await([] { return true; });
    if (generation <= ended_ || finished_) throw regroup{end_.cause};
  }

  // Any thread may call the rest.

  /// What has ended that generation or a later one, if it has ended.
  std::optional<fault> end_of(std::int64_t generation) {
    const std::scoped_lock lock{mutex_};
    return generation <= ended_ || failure_ ? std::optional{end_} : std::nullopt;
  }

  bool is_in_section() const { return is_any_in_section_; }

  void abandon(std::int64_t generation, fault_kind kind, std::string cause) {
    post([generation, kind, cause = std::move(cause)](protocol& machine) {
      machine.abandon(generation, kind, cause);
    });
  }

  void mark_responsive(std::int64_t generation) {
    post([generation](protocol& machine) { machine.mark_responsive(generation); });
  }

  void set_section_deadline(instant end) {
    post([end](protocol& machine) { machine.set_section_deadline(end); });
  }

  void set_request(const rank_request& request) {
    post([request](protocol& machine) { machine.set_request(request); });
  }

 private:
  std::int64_t latest() const { return current_ ? current_->generation : 0; }

  std::unique_lock<std::mutex> await(const std::function<bool()>& ready,
                                     const std::function<void()>& now_and_then = {}) {
    std::unique_lock lock{mutex_};
    while (true) {
      changed_.wait_for(lock, std::chrono::milliseconds{100},
                        [&] { return failure_ || ready() || save_request_; });
      if (failure_) std::rethrow_exception(failure_);
      if (ready()) return lock;
      const auto request = std::exchange(save_request_, std::nullopt);
      const auto overdue = take_overdue();
      lock.unlock();
      if (request) to_.on_save_request(*request);
      if (overdue && to_.on_overdue) to_.on_overdue(*overdue);
      if (now_and_then) now_and_then();
      lock.lock();
    }
  }

  std::optional<std::int64_t> take_overdue() {
    if (latest() > ended_ || clock::now() < successor_due_) return std::nullopt;
    successor_due_ = instant::max();
    return ended_;
  }

  void publish(const std::function<void()>& change) {
    {
      const std::scoped_lock lock{mutex_};
      change();
    }
    changed_.notify_all();
  }

  void generation_began(const local_view& place) override {
    publish([&] {
      current_ = {place, fault_signal_.get_token()};
      save_request_.reset();
    });
  }

  void ended(std::int64_t generation, const fault& why, bool should_report) override {
    const bool in_order = why.kind == fault_kind::none;
    publish([&] {
      ended_ = generation;
      ended_at_ = clock::now();
      successor_due_ = deadline_after(shape().heartbeat_timeout);
      end_ = why;
      if (in_order) end_.cause = "a process is joining, or a command has been carried out";
    });
    if (in_order) return;
    if (shape().restart_processes && why.kind != fault_kind::stalled) {
      if (should_report) announce_restart(generation, why);
      return;
    }
    // Generations that ended in order share the signal of the next, so its fault frees them too.
    std::exchange(fault_signal_, {}).request_stop();
  }

  /// No regrouping will tell who was lost. The protocol is over, so this may block.
  void announce_restart(std::int64_t generation, const fault& why) {
    const auto sealed = why.culprit != 0 ? records().try_to_read_seal(generation) : member_list{};
    report(restart_event(generation, why, sealed));
  }

  void section_changed(bool anybody) override { is_any_in_section_ = anybody; }

  void must_save(const save_request& request) override {
    publish([&] { save_request_ = request; });
  }

  void vote_decided(const std::optional<vote_set>& votes) override {
    publish([&] {
      has_outcome_ = true;
      outcome_ = votes;
    });
  }

  void finished() override {
    publish([&] { finished_ = true; });
  }

  void failed(const std::exception_ptr& why) override {
    publish([&] { failure_ = why; });
    fault_signal_.request_stop();
  }

  /// The handler comes first, so that a framework which cannot unwind is never made to.
  void must_restart(const std::string& why) override {
    to_.on_eviction(latest(), why);
    failed(std::make_exception_ptr(fatal_error{why}));
  }

  void report(event news) override { to_.on_event(news); }

  listeners to_;
  std::stop_source fault_signal_;
  bool started_ = false;
  std::atomic<bool> is_any_in_section_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<generation_view> current_;
  std::int64_t ended_ = 0;
  instant ended_at_;
  instant successor_due_ = instant::max();
  fault end_{fault_kind::none, 0, "the generation is over"};
  std::optional<save_request> save_request_;
  bool has_outcome_ = false;
  std::optional<vote_set> outcome_;
  bool finished_ = false;
  std::exception_ptr failure_;
};

/// A member's link to its generation through the membership protocol.
class protocol_link final : public member_link {
 public:
  protocol_link(membership_client& client, const local_view& view)
      : member_link{view}, client_{&client}, generation_{view.generation} {}

  void abandon(fault_kind kind, const std::string& cause) override {
    client_->abandon(generation_, kind, cause);
  }

  void mark_responsive() override { client_->mark_responsive(generation_); }
  std::optional<fault> end() override { return client_->end_of(generation_); }
  bool is_any_rank_in_section() override { return client_->is_in_section(); }

 private:
  vote_set exchange(vote_set mine, round_kind kind) override {
    return client_->round(generation_, kind, std::move(mine));
  }

  membership_client* client_;
  std::int64_t generation_;
};

}  // namespace stint::detail
