#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <utility>
#include <vector>

#include <boost/asio/basic_waitable_timer.hpp>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include <stint/net/detail/channel.hpp>
#include <stint/net/detail/endpoint.hpp>
#include <stint/net/detail/reactor_thread.hpp>
#include <stint/net/detail/socket.hpp>

namespace stint::detail {

/// Authenticated messages between processes. A link is dialled by the first message and kept.
/// Messages to one peer arrive in order, or `lost` is called. Once it has been opened, only the
/// reactor's thread may use it.
class transport {
 public:
  /// All run on the reactor's thread, never from inside `send`.
  struct handlers {
    /// Throwing drops the link.
    std::function<void(process_id from, std::string frame)> received{};
    /// `is_dead` if the peer's host closed or refused the link.
    std::function<void(process_id peer, const std::string& why, bool is_dead)> lost{};
    /// Somebody connected and did not prove to be a member, or broke the rules of the wire.
    std::function<void(const std::string& ip, const std::string& why)> rejected{};
    /// Called at the start, and when `tick_by` asks.
    std::function<void()> tick{};
  };

  transport(reactor_thread& home, process_id self, const std::string& address,
            std::string_view secret)
      : transport{home, self, listen_on(socket_address::resolve(address, 0)), secret} {}

  transport(const transport&) = delete;
  transport& operator=(const transport&) = delete;
  ~transport() = default;

  const endpoint& self() const { return self_; }

  void open_for(handlers callbacks) {
    on_ = std::move(callbacks);
    home_->post([this] { tick(); });
  }

  void send(const endpoint& to, std::string frame) {
    if (!routes_.contains(to.id)) {
      try {
        const auto key = open(dial(socket_address::resolve(to.ip, to.port)), to.id, to.ip);
        routes_[to.id] = {key};
        links_.at(key).wire->send(std::to_string(self_.id) + ">" + std::to_string(to.id));
      } catch (const error& problem) {
        home_->post([this, id = to.id, why = std::string{problem.what()},
                     is_dead = proves_death(problem)] { on_.lost(id, why, is_dead); });
        return;
      }
    }
    reply(to.id, std::move(frame));
  }

  /// Sends over an existing link, if there is still one.
  void reply(process_id to, std::string frame) {
    const auto route = routes_.find(to);
    if (route != routes_.end()) links_.at(route->second.front()).wire->send(std::move(frame));
  }

  /// Drops the links to a peer without calling `lost`. Not from inside `received`.
  void disconnect(process_id peer) {
    if (const auto route = routes_.extract(peer)) {
      for (const auto key : route.mapped()) links_.erase(key);
    }
  }

  void tick_by(instant when) {
    if (when >= next_tick_) return;
    timer_.expires_at(next_tick_ = when);
    timer_.async_wait([this](const boost::system::error_code& cancelled) {
      if (!cancelled) tick();
    });
  }

 private:
  static constexpr seconds introduction_timeout{10};
  static constexpr std::size_t most_callers = 192;
  static constexpr std::uint32_t longest_introduction = 64;

  struct link {
    std::unique_ptr<channel> wire;
    process_id peer;  ///< Zero until a caller has introduced itself.
    std::string ip;
    bool was_used = false;  ///< By the peer.
  };

  transport(reactor_thread& home, process_id self, unique_fd listener, std::string_view secret)
      : home_{&home},
        self_{self, socket_address::of(listener).ip(), socket_address::of(listener).port()},
        tls_{secret},
        timer_{home.reactor().get_executor()},
        listener_{home.reactor(), std::move(listener), [this] { accept(); }} {}

  static bool proves_death(const std::exception& problem) {
    return dynamic_cast<const unreachable*>(&problem) == nullptr;
  }

  std::uint64_t open(unique_fd socket, process_id peer, std::string ip) {
    const auto key = ++links_opened_;
    const auto side = peer != 0 ? tls_stream::role::client : tls_stream::role::server;
    probe_when_idle(socket);
    auto wire = std::make_unique<channel>(home_->reactor(), tls_, std::move(socket), side,
                                          [this, key] { serve(key); });
    links_.emplace(key, link{std::move(wire), peer, std::move(ip)});
    return key;
  }

  /// Callers that say nothing must not use up the descriptors, so the rest wait in the kernel.
  void accept() {
    socket_address from;
    while (callers_.size() < most_callers) {
      auto socket = accept_from(listener_.fd(), from);
      if (!socket) break;
      callers_[open(std::move(socket), 0, from.ip())] = clock::now();
    }
    if (callers_.size() < most_callers && would_block()) {
      listener_.notify_when(readiness::readable);
      if (!callers_.empty())
        tick_by(deadline_after(introduction_timeout, callers_.begin()->second));
    } else {
      tick_by(deadline_after(seconds{0.01}));
    }
  }

  void serve(std::uint64_t key) {
    auto& current = links_.at(key);
    try {
      const auto longest = [&] {
        return current.peer != 0 ? channel::max_frame : longest_introduction;
      };
      while (auto frame = current.wire->receive(longest())) {
        current.was_used = current.peer != 0;
        current.was_used ? deliver(current, std::move(*frame)) : introduce(key, *frame);
      }
    } catch (const std::exception& problem) {
      close(key, problem);
    }
  }

  void deliver(const link& from, std::string frame) const try {
    on_.received(from.peer, std::move(frame));
  } catch (const std::exception& problem) {
    throw malformed{problem.what()};
  }

  void introduce(std::uint64_t key, const std::string& frame) {
    process_id peer = 0;
    std::from_chars(frame.data(), frame.data() + frame.size(), peer);
    if (peer == 0) throw regroup{"it did not introduce itself"};
    if (!frame.ends_with(">" + std::to_string(self_.id))) {
      throw regroup{"it called for an earlier owner of this port"};
    }
    // A peer that has used a link and calls again has dropped it, where no word could get through.
    const auto is_stale = [&](std::uint64_t other) { return links_.at(other).was_used; };
    if (std::ranges::any_of(routes_[peer], is_stale)) {
      disconnect(peer);
      on_.lost(peer, "it called again", false);
    }
    callers_.erase(key);
    links_.at(key).peer = peer;
    routes_[peer].push_back(key);
  }

  /// Two processes that dial each other at once have two links. The peer is lost with the last,
  /// so that nothing it sent on either goes unread.
  void close(std::uint64_t key, const std::exception& problem) {
    const auto closed = std::move(links_.extract(key).mapped());
    const bool is_stranger = callers_.erase(key) > 0;
    if (on_.rejected && (is_stranger || dynamic_cast<const malformed*>(&problem) != nullptr)) {
      on_.rejected(closed.ip, problem.what());
    }
    if (is_stranger) return;
    auto& others = routes_.at(closed.peer);
    std::erase(others, key);
    if (!others.empty()) return links_.at(others.front()).wire->hang_up();
    routes_.erase(closed.peer);
    on_.lost(closed.peer, problem.what(), proves_death(problem));
  }

  void tick() {
    next_tick_ = instant::max();
    while (!callers_.empty()) {
      const auto patience = callers_.size() < most_callers ? introduction_timeout : seconds{1};
      if (elapsed_since(callers_.begin()->second) < patience) break;
      close(callers_.begin()->first, regroup{"it said nothing"});
    }
    accept();
    if (on_.tick) on_.tick();
  }

  using timer =
      asio::basic_waitable_timer<clock, asio::wait_traits<clock>, asio::io_context::executor_type>;

  reactor_thread* home_;
  endpoint self_;
  tls_context tls_;
  timer timer_;
  instant next_tick_ = instant::max();
  watched_socket listener_;
  std::map<std::uint64_t, link> links_;
  std::map<std::uint64_t, instant> callers_;  ///< Not yet introduced, and when each called.
  std::map<process_id, std::vector<std::uint64_t>> routes_;  ///< The first link is the one to use.
  std::uint64_t links_opened_ = 0;
  handlers on_;
};

}  // namespace stint::detail
