#pragma once

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <string>

#include <stint/core/detail/posix.hpp>

// The sockets of the transport and of the host backend, and how their links fail. Asio cannot set
// close-on-exec, and a socket that leaked into a child would hide its owner's death from the peers.
namespace stint::detail {

/// A link failed without a word from the other host, so the peer may well be alive.
struct unreachable : regroup {
  using regroup::regroup;
};

/// The peer sent what no member would.
struct malformed : regroup {
  using regroup::regroup;
};

/// Throws a plain `regroup` if the error proves the peer dead, and otherwise `unreachable`.
[[noreturn]] inline void throw_link_error(int code) {
  if (code == ECONNREFUSED || code == ECONNRESET || code == EPIPE) throw regroup{errno_text(code)};
  throw unreachable{errno_text(code)};
}

struct socket_address {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  static socket_address resolve(const std::string& host, int port) {
    addrinfo hints{};
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* found = nullptr;
    const int status = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
    if (status != 0) throw config_error{"cannot resolve '" + host + "': " + ::gai_strerror(status)};
    socket_address result;
    std::memcpy(&result.storage, found->ai_addr, found->ai_addrlen);
    result.length = found->ai_addrlen;
    ::freeaddrinfo(found);
    return result;
  }

  /// A name in Linux's abstract namespace, which vanishes with its socket.
  static socket_address local(const std::string& name) {
    socket_address result;
    auto* address = reinterpret_cast<sockaddr_un*>(&result.storage);
    address->sun_family = AF_UNIX;
    const auto copied = name.copy(&address->sun_path[1], sizeof address->sun_path - 1);
    result.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied);
    return result;
  }

  static socket_address of(const unique_fd& socket) {
    socket_address result;
    ::getsockname(socket.get(), result.get(), &result.length);
    return result;
  }

  std::string ip() const {
    std::array<char, NI_MAXHOST> text{};
    ::getnameinfo(get(), length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
    return text.data();
  }

  /// IPv4 and IPv6 keep the port at the same offset.
  int port() const { return ntohs(reinterpret_cast<const sockaddr_in*>(&storage)->sin_port); }
};

inline constexpr int socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

inline void set_socket_option(const unique_fd& socket, int level, int option, int value) {
  ::setsockopt(socket.get(), level, option, &value, sizeof value);
}

/// Makes the kernel close an idle link whose other host has vanished.
inline void enable_keepalive(const unique_fd& socket) {
  set_socket_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_socket_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 60);
  set_socket_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 20);
}

inline unique_fd listen_on(const socket_address& address) {
  unique_fd socket{::socket(address.storage.ss_family, SOCK_STREAM | socket_flags, 0)};
  if (!socket || ::bind(socket.get(), address.get(), address.length) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    const auto cause = errno_text();
    throw config_error{"cannot listen on " + address.ip() + ": " + cause};
  }
  return socket;
}

/// Starts to connect. A failure throws `regroup` now, or shows in the first read or write.
inline unique_fd dial(const socket_address& address) {
  unique_fd socket{::socket(address.storage.ss_family, SOCK_STREAM | socket_flags, 0)};
  if (!socket ||
      (::connect(socket.get(), address.get(), address.length) != 0 && errno != EINPROGRESS)) {
    throw_link_error(errno);
  }
  set_socket_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

/// The next incoming connection, or an empty descriptor if none is waiting.
inline unique_fd accept_from(int listener, socket_address& peer) {
  unique_fd socket{::accept4(listener, peer.get(), &peer.length, socket_flags)};
  if (socket) set_socket_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

}  // namespace stint::detail
