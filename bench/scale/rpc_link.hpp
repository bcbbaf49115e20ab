#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <list>
#include <string_view>

#include <stint/net/detail/rpc_channel.hpp>

#include "network.hpp"
#include "rank_meter.hpp"

namespace scale {

/// Follows the frames in one direction of an RPC connection from outside, by the plain bytes that
/// go into and come out of TLS, and models when each arrives.
///
/// A request for state or for a snapshot is answered on arrival, whatever the server's own clock
/// shows. Any other is a *delivery*, such as a receipt: its reply, and what the server passes on
/// afterwards, may depend on all earlier ones and on the server's own work.
class rpc_link {
  using service = stint::detail::rpc_service;

 public:
  explicit rpc_link(bool is_from_client) : is_from_client_{is_from_client} {}

  /// The first `count` bytes of `rest` were written, which is what remained of a frame.
  void note_written(rank_meter& sender, std::string_view rest, std::size_t count) {
    if (written_ == 0 && is_from_client_) {
      // The first frame names the caller, after the handshakes of TCP and TLS.
      open_at_ = sender.now().time + 4 * network::latency;
      announced_ = rest.size();
    }
    if (written_ == announced_) begin_frame(sender, rest);
    written_ += count;
    sender.counts().rpc_bytes += static_cast<std::int64_t>(count);
  }

  void note_read(rank_meter& receiver, std::size_t count) {
    read_ += count;
    receiver.counts().rpc_bytes += static_cast<std::int64_t>(count);
    if (under_way_.empty() || under_way_.front().end > read_) return;
    const auto [end, kind, arrival] = under_way_.front();
    under_way_.pop_front();
    if (kind == service::reply) return receiver.advance_to(arrival);
    being_served_ = is_delivery(kind) ? receiver.note_delivery(arrival) : arrival;
    being_served_.time -= read_clock(CLOCK_THREAD_CPUTIME_ID);
  }

 private:
  struct frame {
    std::size_t end;  ///< In the stream.
    service kind;
    moment arrival;
  };

  static bool is_delivery(service kind) {
    return kind != service::reply && kind != service::state && kind != service::snapshots;
  }

  void begin_frame(rank_meter& sender, std::string_view whole) {
    service kind{};
    std::memcpy(&kind, whole.data() + whole.size() - sizeof kind, sizeof kind);
    if (is_delivery(kind)) sender.await_deliveries();
    auto sent = kind == service::reply ? being_served_ : sender.now();
    if (kind == service::reply) {
      sent.time += read_clock(CLOCK_THREAD_CPUTIME_ID);
    } else {
      ++sender.counts().rpc_requests;
      ++sent.rpc_round_trips;
    }
    sent.time =
        std::max(sent.time, open_at_) + network::transfer_time(whole.size()) + network::latency;
    under_way_.push_back({announced_ += whole.size(), kind, sent});
  }

  /// The arrival of this thread's last request, less the thread's processor time until then.
  static inline thread_local moment being_served_;

  bool is_from_client_;
  nanoseconds open_at_{};
  std::size_t announced_ = 0;
  std::size_t written_ = 0;
  std::size_t read_ = 0;
  std::list<frame> under_way_;
};

}  // namespace scale
