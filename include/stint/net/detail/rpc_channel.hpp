#pragma once

#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

#include <stint/net/detail/transport.hpp>

namespace stint::detail {

/// Blocking questions and their answers, over a switchboard of its own. Any thread may ask.
class rpc_channel {
 public:
  /// Runs on the line's thread. A frame ends with its number, so that nothing has to be moved.
  using server = std::function<std::string(std::string_view question)>;
  using stranger_report = std::function<void(const std::string& ip, const std::string& why)>;

  rpc_channel(process_id self, const std::string& address, std::string_view secret, server serve,
              stranger_report on_stranger)
      : serve_{std::move(serve)}, board_{thread_, self, address, secret} {
    board_.open_for(
        {[this](process_id peer, std::string frame) { receive(peer, std::move(frame)); },
         [this](process_id peer, const std::string& why, bool) { lose(peer, why); },
         std::move(on_stranger)});
    thread_.start("stint-state");
  }

  rpc_channel(const rpc_channel&) = delete;
  rpc_channel& operator=(const rpc_channel&) = delete;
  ~rpc_channel() { thread_.stop(); }

  const endpoint& self() const { return board_.self(); }

  /// Room for `bytes`, and for what is added on the way.
  static std::string frame_for(std::size_t bytes) {
    std::string frame;
    frame.reserve(channel::prefix_bytes + bytes + sizeof(trailer));
    return frame;
  }

  /// Throws `regroup` if the peer is lost, the time runs out or `stop` is requested.
  std::string ask(const endpoint& peer, std::string question, seconds timeout,
                  const std::stop_token& stop) {
    std::unique_lock lock{mutex_};
    const auto serial = ++serial_;
    auto& mine = open_[serial] = {peer.id};
    const scope_exit close{[&] { open_.erase(serial); }};
    append({serial, 0}, question);
    thread_.post([this, peer, frame = std::move(question)]() mutable {
      board_.send(peer, std::move(frame));
    });
    answered_.wait_until(lock, stop, deadline_after(timeout), [&] { return mine.is_over; });
    if (mine.answer) return std::move(*mine.answer);
    if (!mine.is_over) thread_.post([this, id = peer.id] { board_.disconnect(id); });
    throw regroup{"a peer did not answer for its state: " + mine.failure};
  }

 private:
  struct trailer {
    std::uint64_t serial;
    std::uint64_t is_answer;
  };

  struct rpc_call {
    process_id peer = 0;
    bool is_over = false;
    std::optional<std::string> answer{};
    std::string failure = "the wait was cut short";
  };

  static void append(const trailer& end, std::string& frame) {
    frame.append(reinterpret_cast<const char*>(&end), sizeof end);
  }

  void receive(process_id from, std::string frame) {
    trailer end{};
    if (frame.size() < sizeof end) throw regroup{"a frame is too short"};
    std::memcpy(&end, &frame[frame.size() - sizeof end], sizeof end);
    frame.resize(frame.size() - sizeof end);
    if (end.is_answer == 0) {
      auto answer = serve_(frame);
      append({end.serial, 1}, answer);
      return board_.reply(from, std::move(answer));
    }
    const std::scoped_lock lock{mutex_};
    const auto found = open_.find(end.serial);
    if (found == open_.end() || found->second.peer != from) return;
    found->second = {from, true, std::move(frame)};
    answered_.notify_all();
  }

  void lose(process_id peer, const std::string& why) {
    const std::scoped_lock lock{mutex_};
    for (auto& [serial, each] : open_) {
      if (each.peer == peer && !each.is_over) each = {peer, true, std::nullopt, why};
    }
    answered_.notify_all();
  }

  server serve_;
  std::mutex mutex_;
  std::condition_variable_any answered_;
  std::uint64_t serial_ = 0;
  std::map<std::uint64_t, rpc_call> open_;
  reactor_thread thread_;
  transport board_;
};

}  // namespace stint::detail
