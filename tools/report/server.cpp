#include "server.hpp"

#include <fmt/core.h>

#include <boost/asio/io_context.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <memory>
#include <utility>

#include <stint/core/error.hpp>

namespace report {
namespace {

namespace http = boost::beast::http;
using boost::asio::ip::tcp;
using boost::system::error_code;
using finder = std::function<std::optional<document>(const std::string&)>;

/// One request and its answer. A client that stalls holds up no other.
class exchange : public std::enable_shared_from_this<exchange> {
 public:
  exchange(tcp::socket socket, const finder& find) : stream_{std::move(socket)}, find_{&find} {}

  void start() {
    stream_.expires_after(timeout);
    http::async_read(stream_, buffer_, request_,
                     [self = shared_from_this()](error_code problem, std::size_t) {
                       if (!problem) self->answer();
                     });
  }

 private:
  static constexpr std::chrono::seconds timeout{30};

  std::pair<http::status, document> look_up() const try {
    const std::string target{request_.target()};
    if (request_.method() != http::verb::get)
      return {http::status::method_not_allowed, {"text/plain", ""}};
    if (auto found = (*find_)(target.substr(0, target.find('?'))))
      return {http::status::ok, *found};
    return {http::status::not_found, {"text/plain", "There are / and /metrics.\n"}};
  } catch (const stint::error& problem) {
    return {http::status::service_unavailable, {"text/plain", problem.what()}};
  }

  void answer() {
    auto [status, found] = look_up();
    response_ = {status, request_.version(), std::move(found.body)};
    response_.set(http::field::content_type, found.type);
    response_.keep_alive(false);
    response_.prepare_payload();
    stream_.expires_after(timeout);
    http::async_write(stream_, response_, [self = shared_from_this()](error_code, std::size_t) {});
  }

  boost::beast::tcp_stream stream_;
  const finder* find_;
  boost::beast::flat_buffer buffer_;
  http::request<http::empty_body> request_;
  http::response<http::string_body> response_;
};

tcp::endpoint endpoint_at(const std::string& where) {
  const auto colon = where.rfind(':');
  auto host = where.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  error_code problem;
  const auto address = boost::asio::ip::make_address(host, problem);
  std::uint16_t port = 0;
  const auto* end = where.data() + where.size();
  const auto parsed = std::from_chars(where.data() + (colon + 1), end, port);
  if (!problem && parsed.ec == std::errc{} && parsed.ptr == end) return {address, port};
  throw stint::config_error{"--listen is '" + where + "', not IP-ADDRESS:PORT"};
}

}  // namespace

void serve(const std::string& where, const finder& find) try {
  boost::asio::io_context loop;
  tcp::acceptor acceptor{loop, endpoint_at(where)};
  std::function<void()> accept_next = [&] {
    acceptor.async_accept([&](error_code problem, tcp::socket socket) {
      if (!problem) std::make_shared<exchange>(std::move(socket), find)->start();
      accept_next();
    });
  };
  accept_next();
  fmt::print("serving http://{}:{}/metrics\n", where.substr(0, where.rfind(':')),
             acceptor.local_endpoint().port());
  std::fflush(stdout);
  loop.run();
} catch (const boost::system::system_error& problem) {
  throw stint::config_error{"cannot listen at " + where + ": " + problem.code().message()};
}

}  // namespace report
