#include <condition_variable>
#include <deque>

#include <stint/net/detail/transport.hpp>

#include "support.hpp"

using namespace stint::detail;

namespace {

class desk {
 public:
  desk(process_id id, const std::string& secret) : board_{thread_, id, "127.0.0.1", secret} {
    board_.open_for(
        {[this](process_id from, const std::string& frame) {
           note(std::to_string(from) + ":" + frame);
         },
         [this](process_id, const std::string& why, bool is_dead) {
           note((is_dead ? "lost: " : "cut off: ") + why);
         },
         [this](const std::string&, const std::string& why) { note("rejected: " + why); }});
    thread_.start("test");
  }

  desk(const desk&) = delete;
  desk& operator=(const desk&) = delete;
  ~desk() { thread_.stop(); }

  const endpoint& self() const { return board_.self(); }

  void send(const endpoint& to, const std::string& frame) {
    thread_.post([this, to, frame] { board_.send(to, frame); });
  }

  void disconnect(process_id peer) {
    thread_.post([this, peer] { board_.disconnect(peer); });
  }

  std::string next() {
    std::unique_lock lock{mutex_};
    if (!changed_.wait_for(lock, stint::seconds{30}, [&] { return !news_.empty(); }))
      return "nothing";
    auto first = std::move(news_.front());
    news_.pop_front();
    return first;
  }

 private:
  void note(std::string news) {
    const std::scoped_lock lock{mutex_};
    news_.push_back(std::move(news));
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> news_;
  reactor_thread thread_;
  transport board_;
};

}  // namespace

TEST_SUITE_BEGIN("net");

TEST_CASE("messages of any size arrive in order, also when both ends dial at once") {
  desk a{1, "secret"};
  auto b = std::make_unique<desk>(2, "secret");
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
  desk a{1, "secret"};
  desk b{2, "secret"};
  a.send(b.self(), "first");
  CHECK(b.next() == "1:first");
  a.disconnect(2);
  a.send(b.self(), "second");
  CHECK(b.next() != "1:second");
  CHECK(b.next() == "1:second");
}

TEST_CASE("only a member that calls the right process gets through") {
  desk server{1, "secret"};
  SUBCASE("the wrong secret") {
    desk stranger{2, "guess"};
    stranger.send(server.self(), "hello");
    CHECK(stranger.next().c_str() == doctest::Contains{"secrets may differ"});
    CHECK(server.next().starts_with("rejected"));
  }
  SUBCASE("bytes that are not TLS") {
    const auto socket = dial(socket_address::resolve("127.0.0.1", server.self().port));
    const std::string request = "GET / HTTP/1.1\r\n\r\n";
    REQUIRE(::send(socket.get(), request.data(), request.size(), MSG_NOSIGNAL) > 0);
    CHECK(server.next().starts_with("rejected"));
  }
  SUBCASE("a call for a dead process that had this port") {
    desk caller{2, "secret"};
    caller.send({7, "127.0.0.1", server.self().port}, "hello");
    CHECK(caller.next().starts_with("lost"));
    CHECK(server.next().c_str() == doctest::Contains{"earlier owner"});
  }
  desk member{3, "secret"};
  member.send(server.self(), "hello");
  CHECK(server.next() == "3:hello");
}

TEST_SUITE_END();
