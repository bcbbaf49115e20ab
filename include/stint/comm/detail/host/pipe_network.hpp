#pragma once

#include <array>
#include <cstring>
#include <functional>
#include <list>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include <stint/comm/communicator.hpp>
#include <stint/comm/detail/host/pipe.hpp>
#include <stint/comm/detail/host/rank_tree.hpp>
#include <stint/comm/detail/host/shared_pipe.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/net/detail/interfaces.hpp>
#include <stint/net/detail/socket.hpp>

namespace stint::detail {

/// A host communicator's pipes to and from its peers: shared memory within a host, TCP between
/// hosts. The writer opens a pipe at its first use, and proves with a token that it is a peer.
class pipe_network {
 public:
  pipe_network(asio::io_context& reactor, const bootstrap& setup)
      : reactor_{&reactor}, rank_{setup.rank}, on_stranger_{setup.on_stranger} {
    auto remote = listen_on(listening_address(setup.address));
    const auto bound = socket_address::of(remote);
    const auto local_name = "stint-" + random_token();
    listeners_.emplace_back(reactor, std::move(remote));
    listeners_.emplace_back(reactor, listen_on(socket_address::local(local_name)));

    // A name may be long or hold spaces. If two got one hash, only speed would suffer.
    const auto domain = setup.domain.empty() ? 0 : std::hash<std::string>{}(setup.domain);
    std::ostringstream mine;
    mine << random_bits() << ' ' << random_bits() << ' ' << bound.ip() << ' ' << bound.port() << ' '
         << local_name << ' ' << domain << ' ' << namespace_identity("net") << '/'
         << (setup.host.empty() ? host_name() : setup.host);
    for (const auto& text : setup.size > 1 ? setup.exchange(mine.str()) : std::vector{mine.str()}) {
      std::istringstream fields{text};
      auto& next = peers_.emplace_back();
      fields >> next.token[0] >> next.token[1] >> next.ip >> next.port >> next.local_name >>
          next.domain;
      if (next.domain == "0") next.domain.clear();
      std::getline(fields, next.host);
    }
    if (static_cast<int>(peers_.size()) != setup.size) {
      throw config_error{"the exchange did not give one answer for each rank"};
    }
  }

  std::vector<rank_location> layout() const { return {peers_.begin(), peers_.end()}; }

  pipe_end& writer_to(int rank) {
    auto& target = peer_at(rank);
    if (target.writer) return *target.writer;
    handshake hello{target.token, rank_};
    if (target.host != peer_at(rank_).host) {
      watched_socket socket{*reactor_, dial(socket_address::resolve(target.ip, target.port))};
      target.writer = std::make_unique<tcp_pipe>(std::move(socket), hello.bytes());
      return *target.writer;
    }
    auto socket = dial(socket_address::local(target.local_name));
    const auto memory = shared_pipe::make_memory();
    fd_message packet{hello.bytes()};
    packet.attach(memory.get());
    if (::sendmsg(socket.get(), packet.get(), MSG_NOSIGNAL) < 0) throw regroup{errno_text()};
    target.writer = std::make_unique<shared_pipe>(
        memory, watched_socket{*reactor_, std::move(socket)}, /*writing=*/true);
    return *target.writer;
  }

  /// Null until that rank has connected. The reactor wakes at the next connection.
  pipe_end* reader_from(int rank) {
    if (!peer_at(rank).reader) accept_connections();
    return peer_at(rank).reader.get();
  }

  /// Accepts connections now and then, so that those from other programs are refused even while
  /// this rank waits for no new peer.
  void refuse_unknown_connections(instant now) {
    if (now < next_sweep_) return;
    next_sweep_ = deadline_after(seconds{0.5});
    accept_connections();
  }

 private:
  static constexpr std::size_t most_unknown_connections = 64;
  static constexpr seconds handshake_timeout{10};

  using secret_token = std::array<std::uint64_t, 2>;

  struct peer : rank_location {
    secret_token token{};  ///< Known only to those who took part in the exchange.
    std::string ip;
    int port = 0;
    std::string local_name;
    std::unique_ptr<pipe_end> writer;
    std::unique_ptr<pipe_end> reader;
  };

  struct handshake {
    secret_token token{};
    std::int64_t rank = 0;
    std::array<char, pipe_alignment - sizeof token - sizeof rank> padding{};

    std::span<std::byte> bytes() { return std::as_writable_bytes(std::span{this, 1}); }
  };

  struct pending_connection {
    watched_socket socket;
    std::string ip;
    instant accepted = clock::now();
    handshake hello{};
    std::size_t received = 0;
    unique_fd memory{};
  };

  /// A socket message with room for one file descriptor.
  class fd_message {
   public:
    explicit fd_message(std::span<std::byte> bytes) : body_{bytes.data(), bytes.size()} {
      header_.msg_iov = &body_;
      header_.msg_iovlen = 1;
      header_.msg_control = control_.data();
      header_.msg_controllen = control_.size();
    }

    msghdr* get() { return &header_; }

    void attach(int fd) {
      auto* rights = reinterpret_cast<cmsghdr*>(control_.data());
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      rights->cmsg_len = CMSG_LEN(sizeof fd);
      std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    }

    unique_fd attached() {
      int fd = -1;
      const auto* rights = CMSG_FIRSTHDR(&header_);
      if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
        std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
      }
      return unique_fd{fd};
    }

   private:
    iovec body_;
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control_{};
    msghdr header_{};
  };

  peer& peer_at(std::int64_t rank) { return peers_[static_cast<std::size_t>(rank)]; }

  void accept_connections() {
    for (auto& listener : listeners_) {
      socket_address from;
      while (auto socket = accept_from(listener.fd(), from)) {
        pending_.push_back({{*reactor_, std::move(socket)}, from.ip()});
        from = {};
        if (try_handshake(pending_.back())) pending_.pop_back();
        if (pending_.size() <= most_unknown_connections + 2 * peers_.size()) continue;
        if (!try_handshake(pending_.front())) refuse(pending_.front(), "it said nothing");
        pending_.pop_front();
      }
      listener.notify_when(readiness::readable);
    }
    pending_.remove_if([this](pending_connection& each) { return try_handshake(each); });
  }

  bool refuse(const pending_connection& connection, const std::string& why) const {
    if (on_stranger_) on_stranger_(connection.ip, why);
    return true;
  }

  /// Reads the handshake. True once the connection has become a pipe, or has been refused or
  /// closed.
  bool try_handshake(pending_connection& connection) {
    fd_message packet{connection.hello.bytes().subspan(connection.received)};
    const auto got = ::recvmsg(connection.socket.fd(), packet.get(), MSG_CMSG_CLOEXEC);
    if (got == 0 || (got < 0 && !would_block())) return true;
    if (got > 0) {
      connection.received += static_cast<std::size_t>(got);
      connection.memory = packet.attached();
    }
    if (connection.received < sizeof(handshake)) {
      if (elapsed_since(connection.accepted) > handshake_timeout)
        return refuse(connection, "it said nothing");
      connection.socket.notify_when(readiness::readable);
      return false;
    }
    if (connection.hello.token != peer_at(rank_).token || connection.hello.rank < 0 ||
        connection.hello.rank >= std::ssize(peers_)) {
      return refuse(connection, "it does not have the communicator's token");
    }
    auto& reader = peer_at(connection.hello.rank).reader;
    if (connection.memory) {
      reader = std::make_unique<shared_pipe>(connection.memory, std::move(connection.socket),
                                             /*writing=*/false);
    } else {
      reader = std::make_unique<tcp_pipe>(std::move(connection.socket));
    }
    return true;
  }

  asio::io_context* reactor_;
  int rank_;
  decltype(bootstrap::on_stranger) on_stranger_;
  instant next_sweep_;
  std::vector<watched_socket> listeners_;
  std::list<pending_connection> pending_;
  std::vector<peer> peers_;
};

}  // namespace stint::detail
