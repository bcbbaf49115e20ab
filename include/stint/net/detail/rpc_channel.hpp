#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

#include <stint/core/registration.hpp>
#include <stint/net/detail/transport.hpp>

namespace stint::detail {

/// What a request is for. Each has at most one handler in a process.
// NOLINTNEXTLINE(performance-enum-size): it is sent in a struct that must have no padding.
enum class rpc_service : std::uint64_t { reply, ping, state, snapshots, commands, dump, receipts };

/// Blocking requests between processes, on links and a thread of their own, so that a large one
/// never delays a heartbeat. Any thread may call.
class rpc_channel {
 public:
  /// Runs on the channel's thread, and gives the reply.
  using handler = std::function<std::string(std::string_view request)>;
  using rejection_handler = std::function<void(const std::string& ip, const std::string& why)>;

  rpc_channel(process_id self, const std::string& address, std::string_view secret,
              rejection_handler on_rejected)
      : transport_{thread_, self, address, secret} {
    transport_.start_serving(
        {[this](process_id peer, std::string frame) { receive(peer, std::move(frame)); },
         [this](process_id peer, const std::string& why, bool) { lose(peer, why); },
         std::move(on_rejected)});
    thread_.start("stint-rpc");
  }

  rpc_channel(const rpc_channel&) = delete;
  rpc_channel& operator=(const rpc_channel&) = delete;
  ~rpc_channel() { thread_.stop(); }

  const endpoint& self() const { return transport_.self(); }

  /// A service without a handler replies with nothing. The registration's end waits for a request
  /// that is being handled.
  [[nodiscard]] registration serve(rpc_service service, handler handle) {
    const std::scoped_lock lock{handlers_mutex_};
    handlers_[service] = std::move(handle);
    return registration{[this, service] {
      const std::scoped_lock ended{handlers_mutex_};
      handlers_.erase(service);
    }};
  }

  /// A request or a reply of these bytes, with room for what is added on the way.
  static std::string frame_of(std::span<const std::byte> first,
                              std::span<const std::byte> second = {}) {
    auto frame = frame_for(first.size() + second.size());
    for (const auto part : {first, second}) {
      frame.append(reinterpret_cast<const char*>(part.data()), part.size());
    }
    return frame;
  }

  static std::string frame_for(std::size_t bytes) {
    std::string frame;
    frame.reserve(channel::prefix_bytes + bytes + sizeof(trailer));
    return frame;
  }

  /// The struct that a request starts with, as its bytes.
  template <class Header>
  static Header header_of(std::string_view request) {
    Header header;
    if (request.size() < sizeof header) throw regroup{"a frame is too short"};
    request.copy(reinterpret_cast<char*>(&header), sizeof header);
    return header;
  }

  /// Throws `regroup` unless the reply has that size.
  static void copy_reply(const std::string& reply, std::span<std::byte> into) {
    if (reply.size() != into.size()) throw regroup{"a peer no longer offers its state"};
    reply.copy(reinterpret_cast<char*>(into.data()), into.size());
  }

  /// Throws `regroup` if the peer is lost, the time runs out or `stop` is requested.
  std::string ask(const endpoint& peer, rpc_service service, std::string request, seconds timeout,
                  const std::stop_token& stop = {}) {
    std::unique_lock lock{mutex_};
    const auto serial = ++serial_;
    auto& mine = open_[serial] = {peer.id};
    const scope_exit close{[&] { open_.erase(serial); }};
    append({serial, service}, request);
    thread_.post([this, peer, frame = std::move(request)]() mutable {
      transport_.send(peer, std::move(frame));
    });
    replied_.wait_until(lock, stop, deadline_after(timeout), [&] { return mine.is_over; });
    if (mine.reply) return std::move(*mine.reply);
    if (!mine.is_over) thread_.post([this, id = peer.id] { transport_.disconnect(id); });
    throw regroup{"a peer did not answer for its state: " + mine.failure};
  }

 private:
  /// It ends a frame, so that nothing has to be moved to add or remove it.
  struct trailer {
    std::uint64_t serial;
    rpc_service service;
  };

  struct open_request {
    process_id peer = 0;
    bool is_over = false;
    std::optional<std::string> reply{};
    std::string failure = "the wait was cut short";
  };

  static void append(const trailer& end, std::string& frame) {
    frame.append(reinterpret_cast<const char*>(&end), sizeof end);
  }

  std::string handle(rpc_service service, std::string_view request) {
    const std::scoped_lock lock{handlers_mutex_};
    const auto found = handlers_.find(service);
    return found != handlers_.end() ? found->second(request) : std::string{};
  }

  void receive(process_id from, std::string frame) {
    const auto size = frame.size() - std::min(frame.size(), sizeof(trailer));
    const auto end = header_of<trailer>(std::string_view{frame}.substr(size));
    frame.resize(size);
    if (end.service != rpc_service::reply) {
      auto reply = handle(end.service, frame);
      append({end.serial, rpc_service::reply}, reply);
      return transport_.reply(from, std::move(reply));
    }
    const std::scoped_lock lock{mutex_};
    const auto found = open_.find(end.serial);
    if (found == open_.end() || found->second.peer != from) return;
    found->second = {from, true, std::move(frame)};
    replied_.notify_all();
  }

  void lose(process_id peer, const std::string& why) {
    const std::scoped_lock lock{mutex_};
    for (auto& [serial, each] : open_) {
      if (each.peer == peer && !each.is_over) each = {peer, true, std::nullopt, why};
    }
    replied_.notify_all();
  }

  std::mutex handlers_mutex_;
  std::map<rpc_service, handler> handlers_;
  std::mutex mutex_;
  std::condition_variable_any replied_;
  std::uint64_t serial_ = 0;
  std::map<std::uint64_t, open_request> open_;
  reactor_thread thread_;
  transport transport_;
};

}  // namespace stint::detail
