#include "kernels.hpp"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <vector>

#include "script.hpp"
#include "streams.hpp"

thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;
const int warpSize = doubles::number("WARP", 1);

namespace doubles {
namespace {

/// Runs each lane up to its next shuffle, in turn.
class warp {
 public:
  static warp& of_this_thread() {
    thread_local warp only;
    return only;
  }

  void run(unsigned first_thread, unsigned threads, const std::function<void()>& body) {
    body_ = &body;
    lanes_.resize(threads);
    for (auto& each : lanes_) {
      ::getcontext(&each.context);
      each.context.uc_stack = {each.stack.data(), 0, each.stack.size()};
      each.context.uc_link = &scheduler_;
      each.finished = false;
      ::makecontext(&each.context, run_lane, 0);
    }
    for (; !lanes_[0].finished; round_ ^= 1U) {
      for (lane_ = 0; lane_ < threads; ++lane_) {
        threadIdx.x = first_thread + lane_;
        ::swapcontext(&scheduler_, &lanes_[lane_].context);
        require(lanes_[lane_].finished == lanes_[0].finished, "__shfl_xor_sync",
                "not all lanes of the warp took part");
      }
    }
  }

  std::uint64_t exchange(std::uint64_t bits, unsigned gap) {
    const auto round = round_;
    lanes_[lane_].offered.at(round) = bits;
    ::swapcontext(&lanes_[lane_].context, &scheduler_);
    return lanes_.at(lane_ ^ gap).offered.at(round);
  }

 private:
  struct lane {
    ucontext_t context{};
    std::vector<std::byte> stack = std::vector<std::byte>(std::size_t{64} << 10U);
    std::array<std::uint64_t, 2> offered{};
    bool finished = false;
  };

  static void run_lane() {
    auto& self = of_this_thread();
    (*self.body_)();
    self.lanes_[self.lane_].finished = true;
  }

  const std::function<void()>* body_ = nullptr;
  std::vector<lane> lanes_;
  ucontext_t scheduler_{};
  unsigned lane_ = 0;
  unsigned round_ = 0;
};

/// Last to first, since nothing may depend on the order.
void run_grid(const cudaLaunchConfig_t& launch, const std::function<void()>& body) {
  gridDim = launch.gridDim;
  blockDim = launch.blockDim;
  const auto lanes = static_cast<unsigned>(warpSize);
  for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) {
    for (auto index = (blockDim.x + lanes - 1) / lanes; index-- > 0;) {
      const auto first = threadIdx.x = index * lanes;
      lanes == 1 ? body()
                 : warp::of_this_thread().run(first, std::min(lanes, blockDim.x - first), body);
    }
  }
}

}  // namespace

cudaError_t enqueue_grid(const cudaLaunchConfig_t& launch,
                         std::function<std::function<void()>()> prepare) {
  const char* call = "a kernel launch";
  const auto& [grid, block] = std::tie(launch.gridDim, launch.blockDim);
  require(grid.x > 0 && block.x > 0 && block.x <= 1024, call, "the configuration is invalid");
  require(grid.y * grid.z * block.y * block.z == 1, call, "the doubles have one dimension");
  require(launch.stream == nullptr || stream_at(launch.stream, call).device == current_device(),
          call, "the stream is not of the current device");
  enqueue(launch.stream, call,
          [launch, prepare = std::move(prepare)] { run_grid(launch, prepare()); });
  return sticky_error();
}

std::uint64_t shuffle_xor(unsigned lanes, std::uint64_t bits, int gap) {
  require(lanes == ~0U, "__shfl_xor_sync", "the doubles shuffle only whole warps");
  return warp::of_this_thread().exchange(bits, static_cast<unsigned>(gap));
}

}  // namespace doubles
