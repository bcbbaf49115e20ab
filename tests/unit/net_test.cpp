#include <condition_variable>
#include <deque>

#include <stint/net/detail/transport.hpp>

#include "support.hpp"

using namespace stint::detail;

namespace {

/// A transport on a thread of its own, whose callbacks the test reads as lines of text.
class peer_process {
 public:
  peer_process(process_id id, const std::string& secret)
      : transport_{thread_, id, "127.0.0.1", secret} {
    transport_.start_serving(
        {[this](process_id from, const std::string& frame) {
           record(std::to_string(from) + ":" + frame);
         },
         [this](process_id, const std::string& why, bool is_dead) {
           record((is_dead ? "lost: " : "cut off: ") + why);
         },
         [this](const std::string&, const std::string& why) { record("rejected: " + why); }});
    thread_.start("test");
  }

  peer_process(const peer_process&) = delete;
  peer_process& operator=(const peer_process&) = delete;
  ~peer_process() { thread_.stop(); }

  const endpoint& self() const { return transport_.self(); }

  void send(const endpoint& to, const std::string& frame) {
    thread_.post([this, to, frame] { transport_.send(to, frame); });
  }

  void disconnect(process_id peer) {
    thread_.post([this, peer] { transport_.disconnect(peer); });
  }

  std::string next() {
    std::unique_lock lock{mutex_};
    if (!changed_.wait_for(lock, stint::seconds{30}, [&] { return !events_.empty(); }))
      return "nothing";
    auto first = std::move(events_.front());
    events_.pop_front();
    return first;
  }

 private:
  void record(std::string event) {
    const std::scoped_lock lock{mutex_};
    events_.push_back(std::move(event));
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> events_;
  reactor_thread thread_;
  transport transport_;
};

}  // namespace

TEST_SUITE_BEGIN("net");

TEST_CASE("messages of any size arrive in order, also when both ends dial at once") {
  peer_process a{1, "secret"};
  auto b = std::make_unique<peer_process>(2, "secret");
  const std::vector<std::string> frames{"first", "", std::string(std::size_t{20} << 20U, 'x'),
                                        "last"};
  for (const auto& frame : frames) {
    a.send(b->self(), frame);
    b->send(a.self(), frame);
  }
  for (const auto& frame : frames) {
    CHECK((a.next() == "2:" + frame));
    CHECK((b->next() == "1:" + frame));
  }
  const auto gone = b->self();
  b.reset();
  CHECK(a.next().starts_with("lost"));
  a.send(gone, "anybody?");
  CHECK(a.next().starts_with("lost"));
}

TEST_CASE("a peer that drops its link and calls again is reported lost in between") {
  peer_process a{1, "secret"};
  peer_process b{2, "secret"};
  a.send(b.self(), "first");
  CHECK(b.next() == "1:first");
  a.disconnect(2);
  a.send(b.self(), "second");
  CHECK(b.next() != "1:second");
  CHECK(b.next() == "1:second");
}

TEST_CASE("only a member that calls the right process gets through") {
  peer_process server{1, "secret"};
  SUBCASE("the wrong secret") {
    peer_process outsider{2, "guess"};
    outsider.send(server.self(), "hello");
    CHECK(outsider.next().c_str() == doctest::Contains{"secrets may differ"});
    CHECK(server.next().starts_with("rejected"));
  }
  SUBCASE("bytes that are not TLS") {
    const auto socket = dial(socket_address::resolve("127.0.0.1", server.self().port));
    const std::string request = "GET / HTTP/1.1\r\n\r\n";
    REQUIRE(::send(socket.get(), request.data(), request.size(), MSG_NOSIGNAL) > 0);
    CHECK(server.next().starts_with("rejected"));
  }
  SUBCASE("a call for a dead process that had this port") {
    peer_process caller{2, "secret"};
    caller.send({7, "127.0.0.1", server.self().port}, "hello");
    CHECK(caller.next().starts_with("lost"));
    CHECK(server.next().c_str() == doctest::Contains{"earlier owner"});
  }
  peer_process member{3, "secret"};
  member.send(server.self(), "hello");
  CHECK(server.next() == "3:hello");
}

TEST_SUITE_END();
