#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <stint/core/detail/posix.hpp>

namespace doubles {

enum class outcome : std::uint8_t { done, stopped, peer_lost, shared_gpu };

struct message {
  int peer;
  std::span<std::byte> bytes;
};

/// A Unix socket from each rank to each other, in the abstract namespace so that none is left over.
class links {
 public:
  using stop_check = std::function<bool()>;

  /// Waits for all ranks of the communicator called `name`, if need be for ever.
  outcome connect(const std::string& name, int rank, int size, const std::string& gpu,
                  const stop_check& stopped);

  /// A send completes only once it has been received, by a call with the same `label` and size.
  outcome transfer(const std::string& label, const std::vector<message>& sends,
                   const std::vector<message>& receives, const stop_check& stopped);

  /// Every rank's bytes, one after another.
  outcome gather(const std::string& label, std::span<std::byte> mine, std::vector<std::byte>& all,
                 const stop_check& stopped);

 private:
  std::vector<stint::detail::unique_fd> out_;
  std::vector<stint::detail::unique_fd> in_;
};

}  // namespace doubles
