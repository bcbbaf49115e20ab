#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <boost/asio/basic_waitable_timer.hpp>

#include <stint/net/detail/channel.hpp>
#include <stint/net/detail/endpoint.hpp>
#include <stint/net/detail/interfaces.hpp>
#include <stint/net/detail/reactor.hpp>
#include <stint/net/detail/socket.hpp>

namespace stint::detail {

/// Authenticated messages between a job's processes, for the membership protocol and `rpc_channel`.
/// The first message to a peer opens a link, which is kept. Messages to one peer arrive in order,
/// or `lost` is called. After `start_serving`, only the reactor's thread may use the transport.
class transport {
 public:
  /// All run on the reactor's thread, never from inside `send`.
  struct handlers {
    /// A frame has arrived. If the handler throws, the link is dropped.
    std::function<void(process_id from, std::string frame)> received{};
    /// The last link to a peer has failed. `is_dead` if the peer's host closed or refused it.
    std::function<void(process_id peer, const std::string& why, bool is_dead)> lost{};
    /// Somebody connected and did not prove to be a member, or sent a malformed frame.
    std::function<void(const std::string& ip, const std::string& why)> rejected{};
    /// Called at the start, and when `tick_by` asks.
    std::function<void()> tick{};
  };

  transport(reactor_thread& thread, process_id self, const std::string& address,
            std::string_view secret)
      : transport{thread, self, listen_on(listening_address(address)), secret} {}

  const endpoint& self() const { return self_; }

  void start_serving(handlers callbacks) {
    handlers_ = std::move(callbacks);
    thread_->post([this] { tick(); });
  }

  void send(const endpoint& to, std::string frame) {
    if (!routes_.contains(to.id)) {
      try {
        const auto key = open(dial(socket_address::resolve(to.ip, to.port)), to.id, to.ip);
        routes_[to.id] = {key};
        links_.at(key).frames->send(std::to_string(self_.id) + ">" + std::to_string(to.id));
      } catch (const error& problem) {
        thread_->post([this, id = to.id, why = std::string{problem.what()},
                       is_dead = proves_death(problem)] { handlers_.lost(id, why, is_dead); });
        return;
      }
    }
    reply(to.id, std::move(frame));
  }

  /// Sends over an existing link, if there is still one.
  void reply(process_id to, std::string frame) {
    const auto route = routes_.find(to);
    if (route != routes_.end()) links_.at(route->second.front()).frames->send(std::move(frame));
  }

  /// Drops the links to a peer without calling `lost`. Not from inside `received`.
  void disconnect(process_id peer) {
    if (const auto route = routes_.extract(peer)) {
      for (const auto key : route.mapped()) links_.erase(key);
    }
  }

  /// Makes sure that the `tick` handler runs no later than `when`.
  void tick_by(instant when) {
    if (when >= next_tick_) return;
    timer_.expires_at(next_tick_ = when);
    timer_.async_wait([this](const boost::system::error_code& cancelled) {
      if (!cancelled) tick();
    });
  }

 private:
  static constexpr seconds handshake_timeout{10};
  static constexpr std::size_t max_pending = 192;
  static constexpr std::uint32_t max_handshake_frame = 64;

  struct link {
    std::unique_ptr<channel> frames;
    process_id peer;  ///< Zero until an incoming link has completed its handshake.
    std::string ip;
    bool was_used = false;  ///< Whether the peer has sent a message over it.
  };

  transport(reactor_thread& thread, process_id self, unique_fd listener, std::string_view secret)
      : thread_{&thread},
        self_{self, socket_address::of(listener).ip(), socket_address::of(listener).port()},
        tls_{secret},
        timer_{thread.reactor().get_executor()},
        listener_{thread.reactor(), std::move(listener), [this] { accept(); }} {}

  static bool proves_death(const std::exception& problem) {
    return dynamic_cast<const unreachable*>(&problem) == nullptr;
  }

  std::uint64_t open(unique_fd socket, process_id peer, std::string ip) {
    const auto key = ++links_opened_;
    const auto side = peer != 0 ? tls_stream::role::client : tls_stream::role::server;
    enable_keepalive(socket);
    auto frames = std::make_unique<channel>(thread_->reactor(), tls_, std::move(socket), side,
                                            [this, key] { serve(key); });
    links_.emplace(key, link{std::move(frames), peer, std::move(ip)});
    return key;
  }

  /// Accepts up to `max_pending` links, so that silent clients cannot use up the descriptors.
  void accept() {
    socket_address from;
    while (pending_.size() < max_pending) {
      auto socket = accept_from(listener_.fd(), from);
      if (!socket) break;
      pending_[open(std::move(socket), 0, from.ip())] = clock::now();
    }
    if (pending_.size() < max_pending && would_block()) {
      listener_.notify_when(readiness::readable);
      if (!pending_.empty()) tick_by(deadline_after(handshake_timeout, pending_.begin()->second));
    } else {
      tick_by(deadline_after(seconds{0.01}));
    }
  }

  void serve(std::uint64_t key) {
    auto& current = links_.at(key);
    try {
      const auto longest = [&] {
        return current.peer != 0 ? channel::max_frame : max_handshake_frame;
      };
      while (auto frame = current.frames->receive(longest())) {
        current.was_used = current.peer != 0;
        current.was_used ? deliver(current, std::move(*frame)) : complete_handshake(key, *frame);
      }
    } catch (const std::exception& problem) {
      close(key, problem);
    }
  }

  void deliver(const link& from, std::string frame) const try {
    handlers_.received(from.peer, std::move(frame));
  } catch (const std::exception& problem) {
    throw malformed{problem.what()};
  }

  /// The first frame on a link is `FROM>TO`: the ids of the caller and of the process it calls.
  void complete_handshake(std::uint64_t key, const std::string& frame) {
    process_id peer = 0;
    std::from_chars(frame.data(), frame.data() + frame.size(), peer);
    if (peer == 0) throw regroup{"it did not introduce itself"};
    if (!frame.ends_with(">" + std::to_string(self_.id))) {
      throw regroup{"it called for an earlier owner of this port"};
    }
    // A peer that has used a link and connects again has dropped that link without our noticing.
    const auto is_stale = [&](std::uint64_t other) { return links_.at(other).was_used; };
    if (std::ranges::any_of(routes_[peer], is_stale)) {
      disconnect(peer);
      handlers_.lost(peer, "it called again", false);
    }
    pending_.erase(key);
    links_.at(key).peer = peer;
    routes_[peer].push_back(key);
  }

  /// Two processes that dial each other at once have two links. The peer is lost with the last,
  /// so that nothing it sent on either goes unread.
  void close(std::uint64_t key, const std::exception& problem) {
    const auto closed = std::move(links_.extract(key).mapped());
    const bool was_pending = pending_.erase(key) > 0;
    if (handlers_.rejected &&
        (was_pending || dynamic_cast<const malformed*>(&problem) != nullptr)) {
      handlers_.rejected(closed.ip, problem.what());
    }
    if (was_pending) return;
    auto& others = routes_.at(closed.peer);
    std::erase(others, key);
    if (!others.empty()) return links_.at(others.front()).frames->shut_down();
    routes_.erase(closed.peer);
    handlers_.lost(closed.peer, problem.what(), proves_death(problem));
  }

  void tick() {
    next_tick_ = instant::max();
    while (!pending_.empty()) {
      const auto timeout = pending_.size() < max_pending ? handshake_timeout : seconds{1};
      if (elapsed_since(pending_.begin()->second) < timeout) break;
      close(pending_.begin()->first, regroup{"it said nothing"});
    }
    accept();
    if (handlers_.tick) handlers_.tick();
  }

  using timer =
      asio::basic_waitable_timer<clock, asio::wait_traits<clock>, asio::io_context::executor_type>;

  reactor_thread* thread_;
  endpoint self_;
  tls_context tls_;
  timer timer_;
  instant next_tick_ = instant::max();
  watched_socket listener_;
  std::map<std::uint64_t, link> links_;
  std::map<std::uint64_t, instant> pending_;  ///< Links in their handshake, and since when.
  std::map<process_id, std::vector<std::uint64_t>> routes_;  ///< The first link is the one to use.
  std::uint64_t links_opened_ = 0;
  handlers handlers_;
};

}  // namespace stint::detail
