#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <stint/comm/detail/host/pipe_network.hpp>
#include <stint/comm/detail/host/schedule.hpp>

namespace stint::detail {

/// Moves one schedule's bytes through the pipes, a little on each at a time.
class progress_engine {
 public:
  progress_engine(const schedule& plan, pipe_network& pipes)
      : plan_{&plan},
        pipes_{&pipes},
        received_(plan.inflows.size()),
        inbound_{lanes_of(plan.inflows, &schedule::inflow::into)},
        outbound_{lanes_of(plan.outflows, &schedule::outflow::bytes)} {}

  bool finished() const { return inbound_.empty() && outbound_.empty(); }

  /// Whether any byte moved. If none did and `request_wakeups` was set, the reactor will wake when
  /// one can.
  bool advance(bool request_wakeups) {
    const bool sent = advance(outbound_, &progress_engine::send, request_wakeups);
    return advance(inbound_, &progress_engine::receive, request_wakeups) || sent;
  }

  /// The peer of the earliest flow that is left, since later ones may be waiting for that.
  int awaited_rank() const {
    const auto& lanes = inbound_.empty() ? outbound_ : inbound_;
    const lane* earliest = &lanes.front();
    for (const auto& each : lanes) {
      if (each.flows[each.current] < earliest->flows[earliest->current]) earliest = &each;
    }
    return earliest->peer;
  }

 private:
  struct lane {
    int peer;
    std::vector<std::size_t> flows{};
    std::size_t current = 0;
    std::size_t sent = 0;  ///< Of the current outflow.
    signature header{};
    std::size_t header_done = 0;
  };

  template <class Flow, class Span>
  static std::vector<lane> lanes_of(const std::vector<Flow>& flows, Span Flow::* bytes) {
    std::vector<lane> lanes;
    for (std::size_t i = 0; i < flows.size(); ++i) {
      if ((flows[i].*bytes).empty()) continue;
      std::size_t at = 0;
      while (at < lanes.size() && lanes[at].peer != flows[i].peer) ++at;
      if (at == lanes.size()) lanes.push_back({flows[i].peer});
      lanes[at].flows.push_back(i);
    }
    return lanes;
  }

  bool advance(std::vector<lane>& lanes, std::size_t (progress_engine::*turn)(lane&, bool),
               bool wake) {
    std::size_t moved = 0;
    for (auto& each : lanes) {
      try {
        moved += (this->*turn)(each, wake);
      } catch (const regroup& problem) {
        throw regroup{"lost rank " + std::to_string(each.peer) + " in " + plan_->sending.text() +
                      ": " + problem.what()};
      }
    }
    std::erase_if(lanes, [](const lane& each) { return each.current == each.flows.size(); });
    return moved > 0;
  }

  std::size_t send(lane& to, bool wake) {
    const auto& flow = plan_->outflows[to.flows[to.current]];
    const auto ready = flow.source ? received_[*flow.source] : flow.bytes.size();
    if (ready == to.sent) return 0;
    auto& pipe = pipes_->writer_to(to.peer);
    if (wake) pipe.request_wakeup();
    std::size_t moved = 0;
    if (to.header_done < sizeof(signature)) {
      const auto header = std::as_bytes(std::span{&plan_->sending, 1});
      to.header_done += moved = pipe.write_some(header.subspan(to.header_done), true);
      if (to.header_done < sizeof(signature)) return moved;
    }
    const auto written =
        pipe.write_some(flow.bytes.subspan(to.sent, std::min(turn_bytes, ready - to.sent)), false);
    to.sent += written;
    if (to.sent == flow.bytes.size()) {
      ++to.current;
      to.sent = 0;
    }
    return moved + written;
  }

  std::size_t receive(lane& from, bool wake) {
    const auto& flow = plan_->inflows[from.flows[from.current]];
    auto& done = received_[from.flows[from.current]];
    const auto ready = flow.source ? received_[*flow.source] : flow.into.size();
    if (ready == done) return 0;
    auto* pipe = pipes_->reader_from(from.peer);
    if (pipe == nullptr) return 0;
    if (wake) pipe->request_wakeup();
    if (from.header_done < sizeof(signature)) return receive_header(from, *pipe);

    const auto target = flow.into.subspan(done, std::min(turn_bytes, ready - done));
    std::size_t moved = 0;
    if (flow.operand == nullptr) {
      moved = pipe->read_some(target);
    } else {
      const auto arrived = pipe->peek(target.size());
      moved = arrived.size() - arrived.size() % size_of(plan_->expecting.type);
      plan_->kernel(target.data(), flow.operand + done, arrived.data(), moved);
      pipe->consume(moved);
    }
    done += moved;
    if (done == flow.into.size()) ++from.current;
    return moved;
  }

  std::size_t receive_header(lane& from, pipe_reader& pipe) const {
    const auto header = std::as_writable_bytes(std::span{&from.header, 1});
    const auto moved = pipe.read_some(header.subspan(from.header_done));
    from.header_done += moved;
    if (from.header_done == header.size() && from.header != plan_->expecting) {
      throw config_error{"this rank called " + plan_->expecting.text() + " where rank " +
                         std::to_string(from.peer) + " called " + from.header.text()};
    }
    return moved;
  }

  const schedule* plan_;
  pipe_network* pipes_;
  std::vector<std::size_t> received_;
  std::vector<lane> inbound_;
  std::vector<lane> outbound_;
};

}  // namespace stint::detail
