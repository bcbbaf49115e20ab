#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include <stint/elastic/detail/protocol.hpp>
#include <stint/elastic/detail/records.hpp>
#include <stint/net/detail/switchboard.hpp>

namespace stint::detail {

/// This process's place in one generation.
struct tenure {
  std::shared_ptr<const roster> members;
  int rank = 0;
  /// Requested at a fault, but not when the generation ends in order.
  std::stop_token stop;

  std::int64_t generation() const { return members->generation; }
};

/// Runs the protocol against real sockets, a real store and a real clock, on threads of its own,
/// and gives the training thread blocking calls. The protocol's deadlines bound them all.
class agent final : protocol_io {
 public:
  struct setup {
    any_store rendezvous;
    process self;  ///< Its control address is filled in.
    std::string secret;
    job_shape shape;
    std::int64_t first_generation;
    event_sink on_event;
    std::function<void(std::int64_t generation, const std::string& cause)> on_eviction;
  };

  explicit agent(setup from)
      : on_event_{std::move(from.on_event)},
        on_eviction_{std::move(from.on_eviction)},
        records_{from.rendezvous},
        board_{from.self.id(), from.self.control.ip, from.secret},
        protocol_{*this, reachable(from.self), from.shape, from.first_generation} {
    store_line_->board = &board_;
  }

  agent(const agent&) = delete;
  agent& operator=(const agent&) = delete;

  ~agent() override {
    board_.stop();
    const std::scoped_lock lock{store_line_->mutex};
    store_line_->board = nullptr;
  }

  /// Waits for a live generation after `previous`. Nothing once the job is complete. Until the
  /// first call the others do not know of this process, so its start-up cannot hold them up.
  std::optional<tenure> await_generation(std::int64_t previous) {
    if (!std::exchange(started_, true)) start();
    const auto lock =
        await([&] { return finished_ || (latest() > previous && latest() > ended_); });
    return finished_ ? std::nullopt : current_;
  }

  /// Everybody's answers. Throws `regroup` only once it is certain that no survivor gets them.
  tally round(std::int64_t generation, round_kind kind, std::string answer) {
    board_.post([this, generation, kind, answer = std::move(answer)] {
      now().vote(generation, kind, answer);
    });
    const auto lock = await([&] { return has_outcome_ || finished_; });
    if (!std::exchange(has_outcome_, false) || !outcome_) throw regroup{end_cause_};
    return std::move(*outcome_);
  }

  void await_finish() {
    await([&] { return finished_; });
  }

  void throw_if_ended(std::int64_t generation) {
    const auto lock = await([] { return true; });
    if (generation <= ended_ || finished_) throw regroup{end_cause_};
  }

  void abandon(std::int64_t generation, std::string cause) {
    board_.post([this, generation, cause = std::move(cause)] { now().abandon(generation, cause); });
  }

 private:
  static constexpr seconds tick_interval{0.02};

  /// How the store thread answers. It may be abandoned, and outlive the agent.
  struct line {
    std::mutex mutex;
    switchboard* board = nullptr;
  };

  using continuation = std::function<void()>;

  void start() {
    board_.start("stint-control", tick_interval,
                 {[this](process_id peer, const std::string& frame) {
                    now().on_message(peer, decode(frame));
                  },
                  [this](process_id peer, const std::string& why) { now().on_lost(peer, why); },
                  [this](const std::string& ip, const std::string& why) { turned_away(ip, why); },
                  [this] { now().on_tick(); }});
  }

  process reachable(process self) const {
    self.control = board_.self();
    return self;
  }

  protocol& now() { return protocol_.at(clock::now()); }
  std::int64_t latest() const { return current_ ? current_->generation() : 0; }

  std::unique_lock<std::mutex> await(const std::function<bool()>& ready) {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return failure_ || ready(); });
    if (failure_) std::rethrow_exception(failure_);
    return lock;
  }

  void publish(const std::function<void()>& change) {
    {
      const std::scoped_lock lock{mutex_};
      change();
    }
    changed_.notify_all();
  }

  /// `question` runs on the store thread and must not use `this`; its answer runs on the agent's.
  void ask_store(std::function<continuation(const generation_records&)> question) {
    store_thread_.post(
        [this, records = records_, back = store_line_, question = std::move(question)] {
          continuation reply;
          try {
            reply = question(records);
          } catch (const storage_error& problem) {
            reply = [this, why = std::string{problem.what()}] { now().on_store_error(why); };
          } catch (...) {
            reply = [this, why = std::current_exception()] { failed(why); };
          }
          const std::scoped_lock lock{back->mutex};
          if (back->board != nullptr) back->board->post(std::move(reply));
        });
  }

  void send(const contact& to, const message& content) override {
    board_.send(to, encode(content));
  }

  void take_survey() override {
    ask_store([this](const generation_records& records) -> continuation {
      return [this, run = records.take_survey()] { now().on_survey(run); };
    });
  }

  void try_claim(const claim& mine) override {
    ask_store([this, mine](const generation_records& records) -> continuation {
      return [this, generation = mine.generation, previous = records.try_claim(mine)] {
        now().on_claimed(generation, previous);
      };
    });
  }

  void try_seal(const roster& members) override {
    ask_store([this, members](const generation_records& records) -> continuation {
      return [this, generation = members.generation, won = records.try_seal(members)] {
        now().on_sealed(generation, won);
      };
    });
  }

  void record_finish(std::int64_t generation) override {
    ask_store([this, generation](const generation_records& records) -> continuation {
      records.record_finish(generation);
      return [this] { now().on_finish_recorded(); };
    });
  }

  void beat() override {
    if (store_thread_.backlog() > 0) return;
    store_thread_.post([records = records_] {
      try {
        records.beat();
      } catch (const error&) {  // NOLINT(bugprone-empty-catch): a healthy generation trains on.
      }
    });
  }

  void seated(const roster& members, int rank) override {
    publish([&] {
      current_ = {std::make_shared<const roster>(members), rank, fault_signal_.get_token()};
    });
  }

  void ended(std::int64_t generation, const fault& why) override {
    const bool in_order = why.kind == fault_kind::none;
    publish([&] {
      ended_ = generation;
      end_cause_ = in_order ? "a process is joining" : why.cause;
    });
    // Generations that ended in order share the signal of the next, so its fault frees them too.
    if (!in_order) std::exchange(fault_signal_, {}).request_stop();
  }

  void settled(const std::optional<tally>& votes) override {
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

  void evicted(const std::string& why) override {
    failed(std::make_exception_ptr(fatal_error{"evicted: " + why}));
    on_eviction_(latest(), "evicted: " + why);
  }

  void report(event news) override { on_event_(news); }

  void turned_away(const std::string& ip, const std::string& why) {
    if (++strangers_ > 100) return;  // A port scanner must not fill the log.
    report({"rejected", latest(), {{"peer", ip}, {"cause", why}}});
  }

  event_sink on_event_;
  std::function<void(std::int64_t, const std::string&)> on_eviction_;
  generation_records records_;
  switchboard board_;
  protocol protocol_;
  std::stop_source fault_signal_;
  bool started_ = false;
  int strangers_ = 0;
  std::shared_ptr<line> store_line_ = std::make_shared<line>();
  worker store_thread_{"stint-store"};

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<tenure> current_;
  std::int64_t ended_ = 0;
  std::string end_cause_ = "the generation is over";
  bool has_outcome_ = false;
  std::optional<tally> outcome_;
  bool finished_ = false;
  std::exception_ptr failure_;
};

}  // namespace stint::detail
