// Takes the place of a few functions that the library calls, to tell the rank's meter about its
// memory, its threads and its RPCs. Each passes the call on.
#include <dlfcn.h>
#include <malloc.h>
#include <openssl/ssl.h>

#include <array>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <utility>

#include "rank_meter.hpp"
#include "rpc_link.hpp"

using scale::rank_meter;

namespace {

template <class Function>
Function* next_definition(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

void note_heap(void* memory, std::int64_t sign) {
  if (auto* meter = rank_meter::current())
    meter->note_heap(sign * static_cast<std::int64_t>(::malloc_usable_size(memory)));
}

struct thread_start {
  void* (*body)(void*);
  void* argument;
  rank_meter* meter;
  rank_meter::thread_handle thread;
};

void* run_attached(void* given) {
  const auto* start = static_cast<thread_start*>(given);
  const rank_meter::attached attachment{*start->meter, start->thread};
  const std::unique_ptr<const thread_start> owner{start};
  return start->body(start->argument);
}

/// Both directions of a connection.
struct connection {
  std::mutex mutex;  ///< Keeps a reader from noting bytes before their writer has.
  scale::rpc_link from_client{true};
  scale::rpc_link from_server{false};
};

/// The two ends know each other by the random number of the client's hello.
connection& connection_of(const SSL* session) {
  static std::mutex mutex;
  static std::map<std::array<unsigned char, 16>, connection> all;
  std::array<unsigned char, 16> name{};
  SSL_get_client_random(session, name.data(), name.size());
  const std::scoped_lock lock{mutex};
  return all[name];
}

}  // namespace

// Not inlined, or g++ sees `free` meet the result of `new`.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc{};
  note_heap(memory, 1);
  return memory;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  note_heap(memory, -1);
  std::free(memory);
}

void operator delete(void* memory, std::size_t /*bytes*/) noexcept { operator delete(memory); }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): theirs are reserved or terse.

/// A thread works for the rank that has started it.
int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*body)(void*),
                   void* argument) noexcept {
  static auto* const create =
      next_definition<int(pthread_t*, const pthread_attr_t*, void* (*)(void*), void*)>(
          "pthread_create");
  auto* meter = rank_meter::current();
  if (meter == nullptr) return create(thread, attributes, body, argument);
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): the benchmark ends without memory.
  auto* start = new thread_start{body, argument, meter, meter->expect_thread()};
  return create(thread, attributes, run_attached, start);
}

int SSL_write_ex(SSL* session, const void* bytes, std::size_t size, std::size_t* written) {
  static auto* const write = next_definition<decltype(SSL_write_ex)>("SSL_write_ex");
  auto* meter = rank_meter::current();
  if (meter == nullptr) return write(session, bytes, size, written);
  if (SSL_is_init_finished(session) != 1) {
    if (const int result = SSL_do_handshake(session); result != 1) return result;
  }
  auto& both = [&]() -> connection& {
    const rank_meter::paused pause;
    return connection_of(session);
  }();
  const std::scoped_lock lock{both.mutex};
  const int result = write(session, bytes, size, written);
  if (result != 1) return result;
  const rank_meter::paused pause;
  (SSL_is_server(session) == 1 ? both.from_server : both.from_client)
      .note_written(*meter, {static_cast<const char*>(bytes), size}, *written);
  return result;
}

int SSL_read_ex(SSL* session, void* into, std::size_t size, std::size_t* count) {
  static auto* const read = next_definition<decltype(SSL_read_ex)>("SSL_read_ex");
  const int result = read(session, into, size, count);
  if (result != 1 || rank_meter::current() == nullptr) return result;
  const rank_meter::paused pause;
  auto& both = connection_of(session);
  const std::scoped_lock lock{both.mutex};
  (SSL_is_server(session) == 1 ? both.from_client : both.from_server)
      .note_read(*pause.meter(), *count);
  return result;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
