#pragma once

#include <cstddef>
#include <span>

namespace stint::detail {

/// What precedes data in a pipe is padded to this. The kernel copies socket data several times
/// faster when its source and destination are aligned alike.
inline constexpr std::size_t pipe_alignment = 64;

/// The most bytes that move in one read or write, so that the next rank can start on them early.
inline constexpr std::size_t max_transfer_bytes = std::size_t{256} << 10U;

/// One end of a pipe: a one-way byte stream between two ranks of a host communicator. No call
/// blocks. A call that can do nothing returns zero bytes, or throws `regroup` if the peer is gone.
class pipe_end {
 public:
  virtual ~pipe_end() = default;

  /// Asks the reactor to wake when this end can move. The caller then tries once more before it
  /// sleeps, since the peer may have moved just before.
  virtual void request_wakeup() = 0;
};

class pipe_writer : public pipe_end {
 public:
  /// With `more_follows`, the bytes may be held back until the next write.
  virtual std::size_t write_some(std::span<const std::byte> bytes, bool more_follows) = 0;
};

class pipe_reader : public pipe_end {
 public:
  virtual std::size_t read_some(std::span<std::byte> into) = 0;
  /// Up to `limit` bytes, at most `max_transfer_bytes`, in place, so that they can be reduced
  /// without a copy.
  virtual std::span<const std::byte> peek(std::size_t limit) = 0;
  virtual void consume(std::size_t bytes) = 0;
};

}  // namespace stint::detail
