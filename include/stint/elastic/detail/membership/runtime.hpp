#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include <stint/elastic/detail/membership/protocol.hpp>
#include <stint/elastic/detail/membership/rendezvous/records.hpp>
#include <stint/net/detail/transport.hpp>

namespace stint::detail {

/// The threads that run the protocol.
struct control_threads {
  reactor_thread network;
  serial_executor store{"stint-store"};
};

/// Runs the protocol against real sockets, a real store and a real clock. What the protocol has to
/// say to the training loop is left to a subclass.
class protocol_runtime : protected protocol_io {
 public:
  struct setup {
    any_store rendezvous;
    process self;  ///< Its control address is filled in.
    std::string secret;
    job_shape shape;
    std::int64_t first_generation = 1;
    std::function<void(const std::string& ip, const std::string& why)> on_stranger{};
  };

  protocol_runtime(control_threads& threads, setup from)
      : threads_{&threads},
        setup_{std::move(from)},
        records_{setup_.rendezvous},
        board_{threads.network, setup_.self.id(), setup_.self.control.ip, setup_.secret},
        protocol_{*this, made_reachable(), setup_.shape, setup_.first_generation} {}

  protocol_runtime(const protocol_runtime&) = delete;
  protocol_runtime& operator=(const protocol_runtime&) = delete;

  ~protocol_runtime() override {
    const std::scoped_lock lock{store_line_->mutex};
    store_line_->is_open = false;
  }

  const process& self() const { return setup_.self; }

  /// Until then the others do not know of this process.
  void start() {
    board_.open_for({[this](process_id peer, const std::string& frame) {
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

  /// Any thread may call.
  void tell(input news) {
    threads_->network.post([this, news = std::move(news)] { feed(news); });
  }

 private:
  /// How the store thread answers. It may be abandoned, and outlive the driver.
  struct line {
    std::mutex mutex;
    bool is_open = true;
  };

  const process& made_reachable() {
    setup_.self.control = board_.self();
    return setup_.self;
  }

  void feed(const input& news) {
    news(protocol_.at(clock::now()));
    board_.tick_by(protocol_.next_tick());
  }

  /// `question` runs on the store thread and must not use `this`; its answer runs on the network's.
  void ask_store(std::function<input(const generation_records&)> question) {
    threads_->store.post(
        [this, records = records_, back = store_line_, question = std::move(question)] {
          input reply;
          try {
            reply = question(records);
          } catch (const storage_error& problem) {
            reply = [why = std::string{problem.what()}](protocol& machine) {
              machine.on_store_error(why);
            };
          } catch (...) {
            reply = [this, why = std::current_exception()](protocol& /*machine*/) { failed(why); };
          }
          const std::scoped_lock lock{back->mutex};
          if (back->is_open) tell(std::move(reply));
        });
  }

  void send(const endpoint& to, const message& content) override {
    board_.send(to, encode(content));
  }

  void disconnect(process_id peer) override { board_.disconnect(peer); }

  void take_survey(const survey_request& asker) override {
    ask_store([asker](const generation_records& records) -> input {
      return [run = records.take_survey(asker)](protocol& machine) { machine.on_survey(run); };
    });
  }

  void try_claim(const claim& mine) override {
    ask_store([mine](const generation_records& records) -> input {
      return [generation = mine.generation, previous = records.try_claim(mine)](protocol& machine) {
        machine.on_claimed(generation, previous);
      };
    });
  }

  void try_seal(const member_list& members) override {
    ask_store([members](const generation_records& records) -> input {
      return [generation = members.generation, won = records.try_seal(members)](protocol& machine) {
        machine.on_sealed(generation, won);
      };
    });
  }

  void record_finish(std::int64_t generation) override {
    ask_store([generation](const generation_records& records) -> input {
      records.record_finish(generation);
      return &protocol::on_finish_recorded;
    });
  }

  void beat(const beat_record& sign) override {
    if (threads_->store.backlog() > 1) return;
    threads_->store.post([records = records_, sign] {
      try {
        records.beat(sign);
      } catch (const error&) {  // NOLINT(bugprone-empty-catch): a healthy generation trains on.
      }
    });
  }

  control_threads* threads_;
  setup setup_;
  generation_records records_;
  transport board_;
  protocol protocol_;
  std::shared_ptr<line> store_line_ = std::make_shared<line>();
};

}  // namespace stint::detail
