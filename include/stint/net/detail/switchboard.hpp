#pragma once

#include <utility>

#include <boost/asio/basic_waitable_timer.hpp>
#include <boost/asio/post.hpp>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include <stint/core/detail/worker.hpp>
#include <stint/net/detail/channel.hpp>
#include <stint/net/detail/contact.hpp>
#include <stint/net/detail/socket.hpp>

namespace stint::detail {

/// Authenticated messages between processes, on a thread of its own. A link is dialled by the
/// first message and kept. Messages to one peer arrive in order, or `lost` is called.
class switchboard {
 public:
  /// All run on the switchboard's thread, never from inside `send`.
  struct handlers {
    /// Throwing drops the link.
    std::function<void(process_id from, std::string frame)> received{};
    std::function<void(process_id peer, const std::string& why)> lost{};
    /// Somebody connected and did not prove to be a member.
    std::function<void(const std::string& ip, const std::string& why)> rejected{};
    std::function<void()> tick{};
  };

  switchboard(process_id self, const std::string& address, std::string_view secret)
      : switchboard{self, listen_on(socket_address::resolve(address, 0)), secret} {}

  switchboard(const switchboard&) = delete;
  switchboard& operator=(const switchboard&) = delete;
  ~switchboard() { stop(); }

  const contact& self() const { return self_; }

  void start(const char* thread_name, seconds tick_interval, handlers callbacks) {
    on_ = std::move(callbacks);
    tick_interval_ = tick_interval;
    post([this] { tick(); });
    thread_ = start_thread(thread_name, [this] { reactor_.run(); });
  }

  /// No handler or posted task runs after this returns.
  void stop() {
    reactor_.stop();
    if (thread_.joinable()) thread_.join();
  }

  /// The one call that other threads may make while it runs.
  void post(std::function<void()> task) { asio::post(reactor_, std::move(task)); }

  void send(const contact& to, std::string frame) {
    if (!routes_.contains(to.id)) {
      try {
        const auto key = open(dial(socket_address::resolve(to.ip, to.port)), to.id, to.ip);
        routes_[to.id] = key;
        links_.at(key).wire->send(std::to_string(self_.id) + ">" + std::to_string(to.id));
      } catch (const error& problem) {
        post([this, id = to.id, why = std::string{problem.what()}] { on_.lost(id, why); });
        return;
      }
    }
    reply(to.id, std::move(frame));
  }

  /// Sends over an existing link, if there is still one.
  void reply(process_id to, std::string frame) {
    const auto route = routes_.find(to);
    if (route != routes_.end()) links_.at(route->second).wire->send(std::move(frame));
  }

 private:
  static constexpr seconds introduction_timeout{10};

  struct link {
    std::unique_ptr<channel> wire;
    process_id peer;  ///< Zero until a caller has introduced itself.
    std::string ip;
    instant opened = clock::now();
  };

  switchboard(process_id self, unique_fd listener, std::string_view secret)
      : self_{self, socket_address::of(listener).ip(), socket_address::of(listener).port()},
        tls_{secret},
        listener_{reactor_, std::move(listener), [this] { accept(); }} {}

  std::uint64_t open(unique_fd socket, process_id peer, std::string ip) {
    const auto key = ++links_opened_;
    const auto side = peer != 0 ? tls_stream::role::client : tls_stream::role::server;
    auto wire = std::make_unique<channel>(reactor_, tls_, std::move(socket), side,
                                          [this, key] { serve(key); });
    links_.emplace(key, link{std::move(wire), peer, std::move(ip)});
    return key;
  }

  void accept() {
    socket_address from;
    while (auto socket = accept_from(listener_.fd(), from)) open(std::move(socket), 0, from.ip());
    // After another error, such as running out of descriptors, the next tick tries again.
    if (would_block()) listener_.notify_when(readiness::readable);
  }

  void serve(std::uint64_t key) {
    auto& current = links_.at(key);
    try {
      while (auto frame = current.wire->receive()) {
        if (current.peer != 0) {
          on_.received(current.peer, std::move(*frame));
          continue;
        }
        if (!frame->ends_with(">" + std::to_string(self_.id))) {
          throw regroup{"it called for an earlier owner of this port"};
        }
        current.peer = std::stoull(*frame);
        routes_.emplace(current.peer, key);
      }
    } catch (const std::exception& problem) {
      close(key, problem.what());
    }
  }

  /// Two processes that dial each other at once have two links. The peer is lost with the last,
  /// so that nothing it sent on either goes unread.
  void close(std::uint64_t key, const std::string& why) {
    const auto closed = std::move(links_.extract(key).mapped());
    if (closed.peer == 0) {
      if (on_.rejected) on_.rejected(closed.ip, why);
      return;
    }
    for (const auto& [other_key, other] : links_) {
      if (other.peer != closed.peer) continue;
      routes_[closed.peer] = other_key;
      other.wire->hang_up();
      return;
    }
    routes_.erase(closed.peer);
    on_.lost(closed.peer, why);
  }

  void tick() {
    listener_.notify_when(readiness::readable);
    for (auto next = links_.begin(); next != links_.end();) {
      const auto& [key, each] = *next++;
      if (each.peer == 0 && elapsed_since(each.opened) > introduction_timeout) {
        close(key, "it said nothing");
      }
    }
    if (on_.tick) on_.tick();
    timer_.expires_at(deadline_after(tick_interval_));
    timer_.async_wait([this](const boost::system::error_code& /*status*/) { tick(); });
  }

  using timer =
      asio::basic_waitable_timer<clock, asio::wait_traits<clock>, asio::io_context::executor_type>;

  contact self_;
  tls_context tls_;
  asio::io_context reactor_{1};
  timer timer_{reactor_.get_executor()};
  watched_socket listener_;
  std::map<std::uint64_t, link> links_;
  std::map<process_id, std::uint64_t> routes_;
  std::uint64_t links_opened_ = 0;
  handlers on_;
  seconds tick_interval_{};
  std::thread thread_;
};

}  // namespace stint::detail
