#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include <stint/elastic/detail/membership/heartbeat_file.hpp>
#include <stint/elastic/detail/membership/protocol.hpp>
#include <stint/elastic/detail/membership/rendezvous/records.hpp>
#include <stint/net/detail/transport.hpp>

namespace stint::detail {

static_assert(vote_set::max_bytes + std::size_t{max_ranks} * 256 <= channel::max_frame);

/// The threads of a `protocol_runtime`. Several runtimes may share them, as in the benchmark.
struct control_threads {
  reactor_thread network;
  serial_executor store{"stint-store"};
};

/// Runs `protocol` against real sockets, a real store and a real clock. The outputs that are meant
/// for the training thread are left to a subclass, such as `membership_client`.
class protocol_runtime : protected protocol_io {
 public:
  struct setup {
    any_store rendezvous;
    process self;  ///< The runtime fills in its control address.
    std::string secret;
    job_shape shape;
    std::int64_t first_generation = 1;
    std::function<void(const std::string& ip, const std::string& why)> on_stranger{};
  };

  protocol_runtime(control_threads& threads, setup from)
      : threads_{&threads},
        setup_{std::move(from)},
        records_{setup_.rendezvous},
        transport_{threads.network, setup_.self.id(), setup_.self.control.ip, setup_.secret},
        protocol_{*this, fill_in_address(), setup_.shape, setup_.first_generation} {}

  ~protocol_runtime() override {
    const std::scoped_lock lock{reply_gate_->mutex};
    reply_gate_->is_open = false;
  }

  const process& self() const { return setup_.self; }

  /// Says which step this process has committed, for its beats. Any thread may call.
  void note_step(std::int64_t step) { step_ = step; }

  /// Begins to serve. Until this call, the other processes do not know of this one.
  void start() {
    transport_.start_serving(
        {[this](process_id peer, const std::string& frame) {
           feed([&](protocol& machine) { machine.on_message(peer, decode(frame)); });
         },
         [this](process_id peer, const std::string& why, bool is_dead) {
           feed([&](protocol& machine) { machine.on_lost(peer, why, is_dead); });
         },
         setup_.on_stranger, [this] { feed(&protocol::on_tick); }});
  }

 protected:
  using input = std::function<void(protocol&)>;

  const job_shape& shape() const { return setup_.shape; }
  const generation_records& records() const { return records_; }

  /// Queues an input for the protocol, which runs on the network thread. Any thread may call.
  void post(input news) {
    threads_->network.post([this, news = std::move(news)] { feed(news); });
  }

 private:
  /// Stops replies from the store thread, which can hang in a call and so outlive the runtime.
  struct reply_gate {
    std::mutex mutex;
    bool is_open = true;
  };

  const process& fill_in_address() {
    setup_.self.control = transport_.self();
    return setup_.self;
  }

  void feed(const input& news) {
    const auto now = clock::now();
    news(protocol_.at(now));
    const auto next = protocol_.next_tick();
    next == instant::max() ? launcher_.stop() : launcher_.beat(now);
    transport_.tick_by(next);
  }

  /// `operation` runs on the store thread and must not use `this`. It returns the protocol's input.
  void call_store(std::function<input(const generation_records&)> operation) {
    threads_->store.post(
        [this, records = records_, gate = reply_gate_, operation = std::move(operation)] {
          input reply;
          try {
            reply = operation(records);
          } catch (const storage_error& problem) {
            reply = [why = std::string{problem.what()}](protocol& machine) {
              machine.on_store_error(why);
            };
          } catch (...) {
            reply = [this, why = std::current_exception()](protocol& /*machine*/) { failed(why); };
          }
          const std::scoped_lock lock{gate->mutex};
          if (gate->is_open) post(std::move(reply));
        });
  }

  void send(const endpoint& to, const message& content) override {
    transport_.send(to, encode(content));
  }

  void disconnect(process_id peer) override { transport_.disconnect(peer); }

  void take_survey(const survey_request& request) override {
    call_store([request](const generation_records& records) -> input {
      return [run = records.take_survey(request)](protocol& machine) { machine.on_survey(run); };
    });
  }

  void try_claim(const claim& mine) override {
    call_store([mine](const generation_records& records) -> input {
      return [generation = mine.generation, previous = records.try_claim(mine)](protocol& machine) {
        machine.on_claimed(generation, previous);
      };
    });
  }

  void try_seal(const member_list& members) override {
    call_store([members](const generation_records& records) -> input {
      return [generation = members.generation, won = records.try_seal(members)](protocol& machine) {
        machine.on_sealed(generation, won);
      };
    });
  }

  void record_finish(std::int64_t generation) override {
    call_store([generation](const generation_records& records) -> input {
      records.record_finish(generation);
      return &protocol::on_finish_recorded;
    });
  }

  void beat(const beat_record& record) override {
    if (threads_->store.backlog() > 1) return;
    auto stamped = record;
    stamped.step = step_;
    threads_->store.post([records = records_, stamped] {
      try {
        records.beat(stamped);
      } catch (const error&) {  // NOLINT(bugprone-empty-catch): a healthy generation trains on.
      }
    });
  }

  control_threads* threads_;
  setup setup_;
  generation_records records_;
  transport transport_;
  protocol protocol_;
  heartbeat_writer launcher_{setup_.shape.heartbeat_timeout};
  std::atomic<std::int64_t> step_ = 0;
  std::shared_ptr<reply_gate> reply_gate_ = std::make_shared<reply_gate>();
};

}  // namespace stint::detail
