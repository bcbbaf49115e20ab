#pragma once

#include <sched.h>
#include <boost/asio/executor_work_guard.hpp>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/detail/call_queue.hpp>
#include <stint/comm/detail/host/algorithms.hpp>
#include <stint/comm/detail/host/average.hpp>
#include <stint/comm/detail/host/pipe_network.hpp>
#include <stint/comm/detail/host/schedule.hpp>

// Runs the host backend's schedules over its pipes.
namespace stint::detail {

/// Runs one schedule for `host_engine`. It never blocks: each `advance` moves a little on every
/// pipe.
class progress_engine {
 public:
  progress_engine(const schedule& plan, pipe_network& pipes)
      : plan_{&plan},
        pipes_{&pipes},
        received_(plan.receives.size()),
        inbound_{queues_of(plan.receives)},
        outbound_{queues_of(plan.sends)} {}

  bool finished() const { return inbound_.empty() && outbound_.empty(); }

  /// Whether any byte moved. If none did and `request_wakeups` was set, the reactor will wake when
  /// one can.
  bool advance(bool request_wakeups) {
    const bool sent = advance(outbound_, &progress_engine::send, request_wakeups);
    return advance(inbound_, &progress_engine::receive, request_wakeups) || sent;
  }

  /// The rank to name in a timeout: the peer of the earliest unfinished transfer, since later
  /// transfers may only be waiting for that.
  int awaited_rank() const {
    const auto current = [](const peer_queue& each) { return each.transfers[each.current]; };
    return std::ranges::min_element(inbound_.empty() ? outbound_ : inbound_, {}, current)->peer;
  }

 private:
  /// For data that no other transfer waits for. An abort is noticed between reads.
  static constexpr std::size_t longest_read = std::size_t{4} << 20U;

  /// The schedule's transfers with one peer in one direction, in order.
  struct peer_queue {
    int peer;
    std::vector<std::size_t> transfers{};
    std::size_t current = 0;
    std::size_t sent = 0;  ///< Bytes of the current send.
    signature header{};
    std::size_t header_done = 0;
  };

  template <class Transfer>
  static std::vector<peer_queue> queues_of(const std::vector<Transfer>& transfers) {
    std::vector<peer_queue> queues;
    for (std::size_t i = 0; i < transfers.size(); ++i) {
      std::size_t at = 0;
      while (at < queues.size() && queues[at].peer != transfers[i].peer) ++at;
      if (at == queues.size()) queues.push_back({transfers[i].peer});
      queues[at].transfers.push_back(i);
    }
    return queues;
  }

  bool advance(std::vector<peer_queue>& queues,
               std::size_t (progress_engine::*step)(peer_queue&, bool), bool wake) {
    std::size_t moved = 0;
    for (auto& each : queues) {
      try {
        moved += (this->*step)(each, wake);
      } catch (const regroup& problem) {
        throw regroup{"lost rank " + std::to_string(each.peer) + " in " + plan_->label.text() +
                      ": " + problem.what()};
      }
    }
    std::erase_if(queues,
                  [](const peer_queue& each) { return each.current == each.transfers.size(); });
    return moved > 0;
  }

  /// The end of a transfer counts as a byte moved, since the transfer may have been empty.
  std::size_t finish_transfer(peer_queue& queue) const {
    ++queue.current;
    queue.sent = 0;
    if (plan_->label.is_pairwise) queue.header_done = 0;
    return 1;
  }

  std::size_t send(peer_queue& to, bool wake) {
    const auto& transfer = plan_->sends[to.transfers[to.current]];
    const auto ready = transfer.source ? received_[*transfer.source] : transfer.bytes.size();
    if (ready == to.sent && !transfer.bytes.empty()) return 0;
    auto& pipe = pipes_->writer_to(to.peer);
    if (wake) pipe.request_wakeup();
    std::size_t moved = 0;
    if (to.header_done < sizeof(signature)) {
      to.header = plan_->label_for(transfer.bytes.size(), transfer.type);
      const auto header = std::as_bytes(std::span{&to.header, 1}).subspan(to.header_done);
      to.header_done += moved = pipe.write_some(header, !transfer.bytes.empty());
      if (to.header_done < sizeof(signature)) return moved;
    }
    if (transfer.bytes.empty()) return finish_transfer(to);
    const auto bytes = transfer.bytes.subspan(to.sent, ready - to.sent);
    const bool is_term = plan_->kernel && !transfer.is_result;
    const auto written = is_term ? pipe.write_some(bytes, false) : pipe.offer_some(bytes);
    to.sent += written;
    return to.sent == transfer.bytes.size() ? finish_transfer(to) : moved + written;
  }

  std::size_t receive(peer_queue& from, bool wake) {
    const auto& transfer = plan_->receives[from.transfers[from.current]];
    auto& done = received_[from.transfers[from.current]];
    const auto ready = transfer.source ? received_[*transfer.source] : transfer.into.size();
    if (ready == done && !transfer.into.empty()) return 0;
    auto* pipe = pipes_->reader_from(from.peer);
    if (pipe == nullptr) return 0;
    if (wake) pipe->request_wakeup();
    std::size_t header = 0;
    if (from.header_done < sizeof(signature)) header = receive_header(from, *pipe, transfer);
    if (from.header_done < sizeof(signature)) return header;
    if (transfer.into.empty()) return finish_transfer(from);

    const auto most = plan_->kernel || transfer.is_forwarded ? max_transfer_bytes : longest_read;
    const auto target = transfer.into.subspan(done, std::min(most, ready - done));
    std::size_t moved = 0;
    if (transfer.operand == nullptr) {
      moved = pipe->read_some(target);
    } else {
      const auto arrived = pipe->peek(target.size());
      moved = arrived.size() - arrived.size() % size_of(plan_->label.type);
      plan_->kernel(target.data(), transfer.operand + done, arrived.data(), moved);
      pipe->consume(moved);
    }
    done += moved;
    return done == transfer.into.size() ? finish_transfer(from) : header + moved;
  }

  std::size_t receive_header(peer_queue& from, pipe_end& pipe,
                             const schedule::receive_op& transfer) const {
    const auto header = std::as_writable_bytes(std::span{&from.header, 1});
    const auto moved = pipe.read_some(header.subspan(from.header_done));
    from.header_done += moved;
    if (from.header_done < header.size()) return moved;
    const auto expected = plan_->label_for(transfer.into.size(), transfer.type);
    if (from.header != expected) throw mismatch(expected, from.header, from.peer);
    return moved;
  }

  static config_error mismatch(const signature& own, const signature& theirs, int peer) {
    const auto other = "rank " + std::to_string(peer);
    if (!own.is_pairwise || !theirs.is_pairwise || own.kind != theirs.kind) {
      return config_error{"this rank called " + own.text() + " where " + other + " called " +
                          theirs.text()};
    }
    const auto amount = [](const signature& each) {
      return each.count == 0 ? "nothing" : elements_text(each.count, each.type);
    };
    return config_error{name_of(own.kind) + ": " + other + " sent " + amount(theirs) +
                        " where this rank expected " + amount(own) +
                        "; both ends of a transfer must give the same count and dtype"};
  }

  const schedule* plan_;
  pipe_network* pipes_;
  std::vector<std::size_t> received_;
  std::vector<peer_queue> inbound_;
  std::vector<peer_queue> outbound_;
};

/// The implementation behind `stint::host`. It owns the pipes, and runs each call's schedules to
/// their end. Its destructor aborts, and waits until the running call has returned.
class host_engine {
 public:
  explicit host_engine(const bootstrap& setup)
      : setup_{setup},
        pipes_{std::in_place, reactor_, setup},
        algorithms_{{setup.rank, pipes_->layout()},
                    setup.keeps_to_ring,
                    [this](const schedule& plan) { run(plan); }},
        on_stop_{setup.stop, [this] { calls_->abort(); }} {
    setup_.exchange = nullptr;
  }

  host_engine(const host_engine&) = delete;
  host_engine& operator=(const host_engine&) = delete;
  ~host_engine() { calls_->close(); }

  const bootstrap& setup() const { return setup_; }
  call_queue& calls() { return *calls_; }

  void perform(const operation& request) {
    perform_with_average(request, setup_.size,
                         [this](const operation& each) { algorithms_.perform(each); });
  }

 private:
  /// A sleep and a wake-up cost about this much, so it is worth polling for as long.
  static constexpr seconds spin_time{50e-6};

  /// A peer on another core answers a small call within this, which is less than two context
  /// switches take.
  static constexpr seconds answer_time{1.5e-6};

  /// Between polls, it gives the core to any thread that wants it, unless an answer is imminent.
  void relax(seconds idle) {
    if (idle < answer_time && !is_core_shared_) return;
    is_core_shared_ = time_taken(::sched_yield) > answer_time;
  }

  /// Closing the pipes fails the peers' calls too, so that none waits for its timeout.
  void shut_down(bool is_idle) {
    reactor_.stop();
    if (is_idle) pipes_.reset();
  }

  void run(const schedule& plan) {
    auto last_moved = clock::now();
    pipes_.value().refuse_unknown_connections(last_moved);
    progress_engine transfer{plan, pipes_.value()};
    for (bool has_moved = true; !transfer.finished();) {
      calls_->throw_if_aborted();
      const auto idle = has_moved ? seconds{0} : elapsed_since(last_moved);
      const bool may_sleep = idle > spin_time;
      const bool had_moved = std::exchange(has_moved, transfer.advance(may_sleep));
      if (has_moved) continue;
      if (had_moved) last_moved = clock::now();
      if (!may_sleep) {
        relax(idle);
      } else if (const auto deadline = deadline_after(setup_.timeout, last_moved);
                 reactor_.run_one_until(deadline) == 0 && clock::now() >= deadline) {
        throw regroup{plan.label.text() + " timed out waiting for rank " +
                      std::to_string(transfer.awaited_rank())};
      }
    }
  }

  bootstrap setup_;
  asio::io_context reactor_{1};
  asio::executor_work_guard<asio::io_context::executor_type> keep_open_{reactor_.get_executor()};
  std::optional<pipe_network> pipes_;
  bool is_core_shared_ = false;  ///< At the last yield, another thread ran.
  host_algorithms algorithms_;
  std::shared_ptr<call_queue> calls_ =
      std::make_shared<call_queue>([this](bool is_idle) { shut_down(is_idle); });
  std::stop_callback<std::function<void()>> on_stop_;
};

}  // namespace stint::detail
