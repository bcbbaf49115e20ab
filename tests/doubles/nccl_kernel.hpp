#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "communicator.hpp"
#include "memory.hpp"

namespace doubles {

struct device_bytes {
  const void* start = nullptr;
  std::size_t size = 0;
  int peer = 0;

  std::span<std::byte> contents() const { return contents_of(start, size, "an NCCL call"); }
};

/// What a collective, or a group's sends and receives on one communicator, put on a stream.
struct kernel {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::string label{};
  std::vector<device_bytes> inputs{};
  std::vector<device_bytes> outputs{};
  /// Makes a collective's output from all ranks' inputs. Empty for sends and receives.
  std::function<void(std::span<std::byte> all, std::span<std::byte> out)> combine{};

  bool is_collective() const { return combine != nullptr; }

  /// A communicator's kernels run in the order of their calls, whatever their streams.
  void put_on_stream() const;
};

}  // namespace doubles
