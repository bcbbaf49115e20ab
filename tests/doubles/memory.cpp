#include "memory.hpp"

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>

#include <stint/core/detail/posix.hpp>

#include "script.hpp"

namespace doubles {
namespace {

constexpr std::size_t capacity = std::size_t{32} << 30U;

class ranges {
 public:
  void add(const void* start, std::size_t bytes) {
    const std::scoped_lock lock{mutex_};
    sizes_[static_cast<const std::byte*>(start)] = bytes;
  }

  /// Its size, or 0 if none starts there.
  std::size_t remove(const void* start) {
    const std::scoped_lock lock{mutex_};
    const auto node = sizes_.extract(static_cast<const std::byte*>(start));
    return node ? node.mapped() : 0;
  }

  bool contain(const void* address, std::size_t bytes) {
    const auto* first = static_cast<const std::byte*>(address);
    const std::scoped_lock lock{mutex_};
    auto found = sizes_.upper_bound(first);
    if (found == sizes_.begin()) return false;
    --found;
    return first + bytes <= found->first + found->second;
  }

 private:
  std::mutex mutex_;
  std::map<const std::byte*, std::size_t> sizes_;
};

void on_segfault(int signal, siginfo_t* cause, void* /*context*/) {
  if (is_on_device(cause->si_addr)) violation("the host touched device memory");
  std::signal(signal, SIG_DFL);
}

struct address_space {
  address_space() {
    ::mprotect(base + capacity, capacity, PROT_READ | PROT_WRITE);
    struct sigaction action{};
    action.sa_sigaction = on_segfault;
    action.sa_flags = SA_SIGINFO;
    ::sigaction(SIGSEGV, &action, nullptr);
  }

  std::byte* base = static_cast<std::byte*>(
      ::mmap(nullptr, 2 * capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::atomic<std::size_t> used = 0;  ///< No address is used twice, so a stale one always shows.
  ranges live;
  ranges pinned;
};

address_space& space() {
  static auto& only = *new address_space;  // Streams may still run while the process exits.
  return only;
}

}  // namespace

void* allocate_on_device(std::size_t bytes) {
  const auto footprint = stint::detail::round_up(bytes + 1, stint::detail::page_size());
  if (footprint > capacity - space().used) return nullptr;
  auto* start = space().base + space().used.fetch_add(footprint);
  std::memset(start + capacity, 0xff, bytes);  // Not a number, in every floating-point type.
  space().live.add(start, bytes);
  return start;
}

void free_on_device(void* start) {
  const auto bytes = space().live.remove(start);
  require(bytes > 0, "cudaFree", "this is not a live allocation");
  ::madvise(static_cast<std::byte*>(start) + capacity, bytes, MADV_DONTNEED);
}

bool is_on_device(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) -
             reinterpret_cast<std::uintptr_t>(space().base) <
         capacity;
}

std::span<std::byte> contents_of(const void* address, std::size_t bytes, const char* call) {
  if (bytes == 0) return {};
  require(space().live.contain(address, bytes), call, "this is not within live device memory");
  return {const_cast<std::byte*>(static_cast<const std::byte*>(address)) + capacity, bytes};
}

void translate_addresses(void* argument, std::size_t bytes) {
  auto* words = static_cast<std::byte*>(argument);
  for (std::size_t at = 0; at + sizeof(void*) <= bytes; at += sizeof(void*)) {
    std::byte* word = nullptr;
    std::memcpy(static_cast<void*>(&word), words + at, sizeof word);
    if (!is_on_device(word)) continue;
    require(space().live.contain(word, 0), "a kernel", "it was given memory that has been freed");
    word += capacity;
    std::memcpy(words + at, static_cast<const void*>(&word), sizeof word);
  }
}

void pin(void* start, std::size_t bytes) {
  require(bytes > 0 && !is_on_device(start) && !space().pinned.contain(start, 1),
          "cudaHostRegister", "this is empty, on the device or pinned already");
  space().pinned.add(start, bytes);
}

void unpin(void* start) {
  require(space().pinned.remove(start) > 0, "cudaHostUnregister", "this was not registered");
}

bool is_pinned(const void* address, std::size_t bytes) {
  const bool pinned = space().pinned.contain(address, 1);
  require(!pinned || space().pinned.contain(address, bytes), "cudaMemcpyAsync",
          "the copy runs past the end of pinned memory");
  return pinned;
}

}  // namespace doubles
