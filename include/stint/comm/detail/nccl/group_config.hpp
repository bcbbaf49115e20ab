#pragma once

#include <nccl.h>

#include <climits>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>

#include <stint/comm/communicator.hpp>
#include <stint/device/cuda.hpp>

// How a communicator's `group_settings` reach NCCL and the GPU.
namespace stint::detail {

/// `group` names the communicator in the error.
inline void check_group_settings(const group_settings& settings, const std::string& group) {
  const auto require = [&](const char* name, std::optional<int> value, int least, int most,
                           const std::string& allowed) {
    if (!value || (*value >= least && *value <= most)) return;
    throw config_error{"the " + std::string{name} + " of " + group + " is " +
                       std::to_string(*value) + ", but must be " + allowed};
  };
  require("min_ctas", settings.min_ctas, 1, INT_MAX, "at least 1");
  const int least = settings.min_ctas.value_or(1);
  require("max_ctas", settings.max_ctas, least, INT_MAX, "at least " + std::to_string(least));
  require("traffic_class", settings.traffic_class, 0, 255, "from 0 to 255");
}

/// The configuration of a non-blocking communicator. A split, a shrink or a grow that is given one
/// inherits nothing from its parent.
inline ncclConfig_t nccl_config_for(const group_settings& settings) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.minCTAs = settings.min_ctas.value_or(config.minCTAs);
  // NCCL refuses a minimum without a maximum, and lowers a maximum to its own limit.
  config.maxCTAs = settings.max_ctas.value_or(settings.min_ctas ? INT_MAX : config.maxCTAs);
  config.trafficClass = settings.traffic_class.value_or(config.trafficClass);
  return config;
}

/// The stream of a communicator with `high_priority`. NCCL has no such setting: a kernel has the
/// priority of its stream. So calls are launched here, ordered by events with the caller's stream.
class priority_stream {
 public:
  explicit priority_stream(const cuda& gpu)
      : owned_{create(gpu)}, stream_{gpu, owned_.get()}, point_{gpu} {}

  cudaStream_t native_handle() const { return owned_.get(); }

  void fork_from(cuda::stream& callers) { order(callers, stream_); }
  void join_into(cuda::stream& callers) { order(stream_, callers); }

 private:
  using owner = std::shared_ptr<std::remove_pointer_t<cudaStream_t>>;

  static owner create(const cuda& gpu) {
    gpu.make_current();
    int lowest = 0;
    int highest = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest),
               "cudaDeviceGetStreamPriorityRange");
    cudaStream_t made = nullptr;
    check_cuda(cudaStreamCreateWithPriority(&made, cudaStreamNonBlocking, highest),
               "cudaStreamCreateWithPriority");
    return {made, [ordinal = gpu.ordinal()](cudaStream_t stream) {
              cudaSetDevice(ordinal);
              cudaStreamDestroy(stream);
            }};
  }

  void order(cuda::stream& earlier, cuda::stream& later) {
    point_.record(earlier);
    later.wait(point_);
  }

  owner owned_;
  cuda::stream stream_;
  cuda::event point_;
};

}  // namespace stint::detail
