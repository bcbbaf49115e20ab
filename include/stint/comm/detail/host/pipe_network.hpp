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
#include <stint/comm/detail/host/rank_tree.hpp>
#include <stint/comm/detail/host/shared_pipe.hpp>
#include <stint/comm/detail/host/tcp_pipe.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/net/detail/socket.hpp>

namespace stint::detail {

/// A rank's pipes to and from its peers: shared memory within a host, TCP between hosts. A pipe
/// is opened by its writer, at the first use.
class pipe_network {
 public:
  pipe_network(asio::io_context& reactor, const bootstrap& setup)
      : reactor_{&reactor}, rank_{setup.rank}, on_stranger_{setup.on_stranger} {
    auto remote = listen_on(socket_address::resolve(setup.address, 0));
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

  std::vector<whereabouts> layout() const { return {peers_.begin(), peers_.end()}; }

  pipe_writer& writer_to(int rank) {
    auto& target = peer_at(rank);
    if (target.writer) return *target.writer;
    greeting hello{target.token, rank_};
    if (target.host != peer_at(rank_).host) {
      target.writer = std::make_unique<tcp_writer>(
          *reactor_, dial(socket_address::resolve(target.ip, target.port)), hello.bytes());
      return *target.writer;
    }
    auto socket = dial(socket_address::local(target.local_name));
    const auto memory = shared_pipe::make_memory();
    envelope letter{hello.bytes()};
    letter.enclose(memory.get());
    if (::sendmsg(socket.get(), letter.get(), MSG_NOSIGNAL) < 0) throw regroup{errno_text()};
    target.writer = std::make_unique<shared_pipe>(
        memory, watched_socket{*reactor_, std::move(socket)}, /*writing=*/true);
    return *target.writer;
  }

  /// Null until that rank has connected; the reactor then wakes when somebody does.
  pipe_reader* reader_from(int rank) {
    if (!peer_at(rank).reader) admit_callers();
    return peer_at(rank).reader.get();
  }

  /// Peers are admitted when they are needed. This sees to everybody else, now and then.
  void turn_strangers_away() {
    if (clock::now() < next_sweep_) return;
    next_sweep_ = deadline_after(seconds{0.5});
    admit_callers();
  }

 private:
  static constexpr std::size_t most_strangers = 64;
  static constexpr seconds greeting_timeout{10};

  using secret_token = std::array<std::uint64_t, 2>;

  struct peer : whereabouts {
    secret_token token{};  ///< Known only to those who took part in the exchange.
    std::string ip;
    int port = 0;
    std::string local_name;
    std::unique_ptr<pipe_writer> writer;
    std::unique_ptr<pipe_reader> reader;
  };

  struct greeting {
    secret_token token{};
    std::int64_t rank = 0;
    std::array<char, pipe_alignment - sizeof token - sizeof rank> padding{};

    std::span<std::byte> bytes() { return std::as_writable_bytes(std::span{this, 1}); }
  };

  struct caller {
    watched_socket socket;
    std::string ip;
    instant arrived = clock::now();
    greeting hello{};
    std::size_t heard = 0;
    unique_fd memory{};
  };

  /// A socket message with room for one file descriptor.
  class envelope {
   public:
    explicit envelope(std::span<std::byte> bytes) : body_{bytes.data(), bytes.size()} {
      header_.msg_iov = &body_;
      header_.msg_iovlen = 1;
      header_.msg_control = control_.data();
      header_.msg_controllen = control_.size();
    }

    msghdr* get() { return &header_; }

    void enclose(int fd) {
      auto* rights = reinterpret_cast<cmsghdr*>(control_.data());
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      rights->cmsg_len = CMSG_LEN(sizeof fd);
      std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    }

    unique_fd enclosed() {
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

  void admit_callers() {
    for (auto& listener : listeners_) {
      socket_address from;
      while (auto socket = accept_from(listener.fd(), from)) {
        callers_.push_back({{*reactor_, std::move(socket)}, from.ip()});
        from = {};
        if (settle(callers_.back())) callers_.pop_back();
        if (callers_.size() <= most_strangers + 2 * peers_.size()) continue;
        if (!settle(callers_.front())) refuse(callers_.front(), "it said nothing");
        callers_.pop_front();
      }
      listener.notify_when(readiness::readable);
    }
    callers_.remove_if([this](caller& each) { return settle(each); });
  }

  bool refuse(const caller& who, const std::string& why) const {
    if (on_stranger_) on_stranger_(who.ip, why);
    return true;
  }

  /// Whether the caller has become a pipe or been turned away.
  bool settle(caller& who) {
    envelope letter{who.hello.bytes().subspan(who.heard)};
    const auto got = ::recvmsg(who.socket.fd(), letter.get(), MSG_CMSG_CLOEXEC);
    if (got == 0 || (got < 0 && !would_block())) return true;
    if (got > 0) {
      who.heard += static_cast<std::size_t>(got);
      who.memory = letter.enclosed();
    }
    if (who.heard < sizeof(greeting)) {
      if (elapsed_since(who.arrived) > greeting_timeout) return refuse(who, "it said nothing");
      who.socket.notify_when(readiness::readable);
      return false;
    }
    if (who.hello.token != peer_at(rank_).token || who.hello.rank < 0 ||
        who.hello.rank >= std::ssize(peers_)) {
      return refuse(who, "it does not have the communicator's token");
    }
    auto& reader = peer_at(who.hello.rank).reader;
    if (who.memory) {
      reader = std::make_unique<shared_pipe>(who.memory, std::move(who.socket), /*writing=*/false);
    } else {
      reader = std::make_unique<tcp_reader>(std::move(who.socket));
    }
    return true;
  }

  asio::io_context* reactor_;
  int rank_;
  decltype(bootstrap::on_stranger) on_stranger_;
  instant next_sweep_;
  std::vector<watched_socket> listeners_;
  std::list<caller> callers_;
  std::vector<peer> peers_;
};

}  // namespace stint::detail
