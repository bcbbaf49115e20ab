#include "links.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <set>

#include "script.hpp"

namespace doubles {
namespace {

using stint::detail::unique_fd;
using short_text = std::array<char, 128>;

constexpr int nap_ms = 2;

short_text padded(const std::string& text) {
  short_text result{};
  text.copy(result.data(), result.size() - 1);
  return result;
}

/// The first descriptor that `use` accepts at that rank's address.
template <class Use>
unique_fd socket_at(const std::string& name, int rank, Use use) {
  sockaddr_un address{AF_UNIX, {}};
  const auto hash = std::hash<std::string>{}(name);
  ("nccl-double-" + std::to_string(hash) + "-" + std::to_string(rank))
      .copy(&address.sun_path[1], sizeof address.sun_path - 1);
  unique_fd socket{::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  if (use(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) return {};
  return socket;
}

/// Reads and writes that happen in order on one socket.
class conversation {
 public:
  void add(short direction, std::span<std::byte> bytes, std::function<void()> then = {}) {
    if (!bytes.empty()) turns_.push_back({direction, bytes, std::move(then)});
  }

  short awaited() const { return turns_.empty() ? short{} : turns_.front().direction; }

  /// False if the peer has gone.
  bool advance(int socket) {
    while (!turns_.empty()) {
      auto& [direction, bytes, then] = turns_.front();
      const auto moved =
          direction == POLLIN
              ? ::recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT)
              : ::send(socket, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      if (moved <= 0) return moved < 0 && stint::detail::would_block();
      bytes = bytes.subspan(static_cast<std::size_t>(moved));
      if (!bytes.empty()) continue;
      if (then) then();
      turns_.pop_front();
    }
    return true;
  }

 private:
  struct turn {
    short direction;
    std::span<std::byte> bytes;
    std::function<void()> then;
  };

  std::deque<turn> turns_;
};

outcome converse(std::map<int, conversation>& sockets, const links::stop_check& stopped) {
  while (!stopped()) {
    std::vector<pollfd> waiting;
    for (auto& [socket, each] : sockets) {
      if (!each.advance(socket)) return outcome::peer_lost;
      if (each.awaited() != 0) waiting.push_back({socket, each.awaited(), 0});
    }
    if (waiting.empty()) return outcome::done;
    ::poll(waiting.data(), waiting.size(), nap_ms);
  }
  return outcome::stopped;
}

}  // namespace

outcome links::connect(const std::string& name, int rank, int size, const std::string& gpu,
                       const stop_check& stopped) {
  out_.resize(static_cast<std::size_t>(size));
  in_.resize(out_.size());
  const auto listener = socket_at(name, rank, ::bind);
  require(listener && ::listen(listener.get(), size) == 0, "creating a communicator",
          "two processes claim one rank");
  for (int peer = 0; peer < size; ++peer) {
    auto& link = out_[static_cast<std::size_t>(peer)];
    for (; !(link = socket_at(name, peer, ::connect)); ::poll(nullptr, 0, 1)) {
      if (stopped()) return outcome::stopped;
    }
    ::send(link.get(), &rank, sizeof rank, MSG_NOSIGNAL);
  }
  for (int accepted = 0; accepted < size;) {
    if (stopped()) return outcome::stopped;
    if (pollfd knock{listener.get(), POLLIN, 0}; ::poll(&knock, 1, nap_ms) <= 0) continue;
    unique_fd link{::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)};
    int peer = 0;
    std::map<int, conversation> greeting;
    greeting[link.get()].add(POLLIN, std::as_writable_bytes(std::span{&peer, 1}));
    if (const auto result = converse(greeting, stopped); result != outcome::done) return result;
    in_.at(static_cast<std::size_t>(peer)) = std::move(link);
    ++accepted;
  }

  auto mine = padded(gpu);
  std::vector<std::byte> all;
  const auto result = gather("init of " + std::to_string(size),
                             std::as_writable_bytes(std::span{mine}), all, stopped);
  std::set<std::string> gpus;
  for (std::size_t at = 0; at < all.size(); at += mine.size()) {
    gpus.emplace(reinterpret_cast<const char*>(&all[at]));
  }
  return result == outcome::done && gpus.size() < in_.size() ? outcome::shared_gpu : result;
}

outcome links::transfer(const std::string& label, const std::vector<message>& sends,
                        const std::vector<message>& receives, const stop_check& stopped) {
  const auto header_for = [&](const message& each) {
    return padded(label + " of " + std::to_string(each.bytes.size()) + " bytes");
  };
  std::map<int, conversation> sockets;
  std::list<short_text> headers;
  std::array<std::byte, 1> receipt{};
  for (const auto& each : sends) {
    auto& talk = sockets[out_.at(static_cast<std::size_t>(each.peer)).get()];
    talk.add(POLLOUT, std::as_writable_bytes(std::span{headers.emplace_back(header_for(each))}));
    talk.add(POLLOUT, each.bytes);
    talk.add(POLLIN, receipt);
  }
  for (const auto& each : receives) {
    auto& talk = sockets[in_.at(static_cast<std::size_t>(each.peer)).get()];
    auto& theirs = headers.emplace_back();
    talk.add(POLLIN, std::as_writable_bytes(std::span{theirs}), [&theirs, mine = header_for(each)] {
      if (theirs != mine) violation(std::string{mine.data()} + " met a peer's " + theirs.data());
    });
    talk.add(POLLIN, each.bytes);
    talk.add(POLLOUT, receipt);
  }
  return converse(sockets, stopped);
}

outcome links::gather(const std::string& label, std::span<std::byte> mine,
                      std::vector<std::byte>& all, const stop_check& stopped) {
  all.resize(mine.size() * in_.size());
  std::vector<message> sends;
  std::vector<message> receives;
  for (std::size_t peer = 0; peer < in_.size(); ++peer) {
    sends.push_back({static_cast<int>(peer), mine});
    receives.push_back(
        {static_cast<int>(peer), std::span{all}.subspan(peer * mine.size(), mine.size())});
  }
  return transfer(label, sends, receives, stopped);
}

}  // namespace doubles
