#pragma once

#include <atomic>
#include <memory>

#include <stint/device/cuda.hpp>

namespace test {

/// A kernel that spins until `release`, and that no abort reaches.
class spinning_kernel {
 public:
  spinning_kernel(const stint::cuda& gpu, stint::cuda::stream& on);

  void release() const { std::atomic_ref{*flag()}.store(1); }

 private:
  int* flag() const { return reinterpret_cast<int*>(pinned_.get()); }

  std::shared_ptr<std::byte> pinned_;
};

}  // namespace test
