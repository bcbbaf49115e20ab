#pragma once

#include <memory>
#include <string>
#include <vector>

#include <stint/comm/collectives.hpp>
#include <stint/comm/communicator.hpp>
#include <stint/core/config.hpp>
#include <stint/device/cpu.hpp>

namespace stint {
namespace detail {
class host_engine;
}

/// Collectives on host memory: shared memory within a host, TCP between hosts.
class host : public collectives<host, cpu::stream> {
 public:
  using device_type = cpu;

  STINT_INLINE explicit host(const bootstrap& setup, const cpu& device = {});
  host(host&&) noexcept = default;
  host& operator=(host&&) noexcept = default;
  ~host() = default;

  static cpu device() { return {}; }

  /// Ranks that pass the same `color` form a communicator, ordered by `key` and then by rank.
  STINT_INLINE host split(int color, int key);
  /// The `members` form a communicator, in their order. Only they call.
  STINT_INLINE host split_among(const std::vector<int>& members);
  /// Before it throws, it ends the calls of all communicators that stem from the same one.
  STINT_INLINE void wait();
  /// Waits for all that is on the stream, and for the calls of all those communicators.
  STINT_INLINE void wait(cpu::stream& stream);
  STINT_INLINE void abort() noexcept;
  /// Whether a call is under way. Any thread may ask.
  STINT_INLINE bool is_busy() const;

 private:
  friend collectives;

  STINT_INLINE host make_group(const std::vector<int>& members, text_exchange exchange);
  /// Gives the texts of the `members`, who all call.
  STINT_INLINE std::vector<std::string> exchange_among(const std::vector<int>& members,
                                                       std::string mine);
  STINT_INLINE void enqueue(operation request, cpu::stream& stream);

  std::shared_ptr<detail::host_engine> engine_;  // Sole owner; the type is incomplete here.
};

static_assert(communicator<host>);

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/comm/host.ipp>
#endif
