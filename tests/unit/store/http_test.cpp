#include <doctest/doctest.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <future>
#include <string>

#include <stint/core/detail/posix.hpp>
#include <stint/net/detail/http.hpp>

using stint::detail::http_client;
using stint::detail::http_error;
using stint::detail::unique_fd;

namespace {

class listener {
 public:
  listener() {
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    REQUIRE(::bind(socket_.get(), generic, size) == 0);
    REQUIRE(::listen(socket_.get(), 1) == 0);
    REQUIRE(::getsockname(socket_.get(), generic, &size) == 0);
    url = "http://127.0.0.1:" + std::to_string(ntohs(address.sin_port)) + "/key";
  }

  unique_fd accept() const { return unique_fd{::accept(socket_.get(), nullptr, nullptr)}; }

  std::string url;

 private:
  unique_fd socket_{::socket(AF_INET, SOCK_STREAM, 0)};
};

/// Reads a request up to the end of `body`, and replies. Returns the request.
std::string serve(const unique_fd& peer, const std::string& body, const std::string& reply) {
  std::string request;
  for (char next = 0; !request.ends_with("\r\n\r\n" + body) && ::read(peer.get(), &next, 1) == 1;) {
    request += next;
  }
  ::send(peer.get(), reply.data(), reply.size(), MSG_NOSIGNAL);
  return request;
}

}  // namespace

TEST_SUITE_BEGIN("http");

TEST_CASE("requests share a connection, and leave nothing behind for the next") {
  const listener server;
  const http_client client{{}};
  unique_fd peer;
  for (const std::string method : {"PUT", "HEAD", "GET", "POST", "DELETE"}) {
    CAPTURE(method);
    const std::string sent = method.starts_with('P') ? std::string{"a\0b", 3} : "";
    const std::string answer = method == "HEAD" ? "" : "moved";
    auto reply = std::async(std::launch::async, [&] {
      return client.send(
          {method.c_str(), server.url, {"X-" + method + ": 1"}, sent, stint::seconds{60}});
    });
    if (!peer) peer = server.accept();
    const auto request = serve(
        peer, sent, "HTTP/1.1 307 \r\nLocation: /other\r\nContent-Length: 5\r\n\r\n" + answer);
    CHECK(request.starts_with(method + " /key HTTP/1.1"));
    CHECK(request.find("X-") == request.find("X-" + method));
    CHECK((request.find("Content-Length") == std::string::npos) == sent.empty());
    const auto got = reply.get();
    CHECK(got.status == 307);
    CHECK(got.body == answer);
  }
}

TEST_CASE("a silent server is given up on, even with no time to wait") {
  const listener server;
  try {
    http_client{{}}.send({"GET", server.url, {}, {}, stint::seconds{0}});
    FAIL("there was a reply");
  } catch (const http_error& problem) {
    CHECK(problem.kind == http_error::cause::timeout);
  }
}

TEST_SUITE_END();
