#pragma once

#include <functional>
#include <memory>

#include <stint/device/cuda.hpp>

namespace test {

/// A CUDA graph, as a framework would keep one.
class graph {
 public:
  graph(stint::cuda::stream& on, const std::function<void()>& work) : stream_{on.native_handle()} {
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    work();
    cudaGraph_t captured = nullptr;
    check(cudaStreamEndCapture(stream_, &captured));
    cudaGraphExec_t runnable = nullptr;
    check(cudaGraphInstantiate(&runnable, captured, 0));
    runnable_.reset(runnable, cudaGraphExecDestroy);
    check(cudaGraphDestroy(captured));
  }

  void replay() const { check(cudaGraphLaunch(runnable_.get(), stream_)); }

 private:
  static void check(cudaError_t status) { stint::detail::check_cuda(status, "a graph"); }

  cudaStream_t stream_;
  std::shared_ptr<CUgraphExec_st> runnable_;
};

}  // namespace test
