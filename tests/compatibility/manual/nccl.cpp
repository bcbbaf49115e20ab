// Frozen: the component stint::nccl, as the manual of release 0.1 shows it.
#include <stint/comm/nccl.hpp>
#include <stint/device/cuda_digest.cuh>
#include <stint/stint.hpp>

#include "gives.hpp"

static_assert(stint::device<stint::cuda> && stint::resizable<stint::nccl>);
static_assert(std::same_as<stint::stream_of<stint::nccl>, stint::cuda::stream>);

inline void adopt(stint::generation<stint::nccl>& gen, const stint::cuda& gpu,
                  cudaStream_t framework_stream, ncclComm_t framework_comm) {
  stint::cuda::stream stream{gpu, framework_stream};
  stint::nccl experts = gen.world().adopt(framework_comm);
  experts.call_native(stream, [&](ncclComm_t raw) {
    return ncclReduce(nullptr, nullptr, 0, ncclFloat, ncclSum, 0, raw, stream.native_handle());
  });
  gives<ncclComm_t>(experts.native_handle());
  gives<cudaEvent_t>(stint::cuda::event{gpu}.native_handle());
  experts.close();
  stint::nccl alone{framework_comm, gpu};
  gives<ncclComm_t>(alone.release());
}

inline void train(const stint::options& options, stint::state& state) {
  const auto gpu = stint::cuda::for_local_rank(options.local_rank);
  stint::cuda::stream stream{gpu};
  const stint::buffer<float> weights{gpu, 2};
  auto gradients = stint::nccl::allocate<float>(gpu, 2);
  gpu.copy(weights.data(), gradients.data(), 8, stream);

  stint::job<stint::nccl> job{options, stint::with_digests(gpu)};
  job.run([&](auto& gen) {
    gen.restore(state);
    const auto hook = gen.world().on_release([] {});
    const auto registered = gen.group("data").register_buffer(gradients);
    gen.group("data").all_reduce(gradients, stream);
    gen.world().wait(stream);
    gen.world().wait();
    gen.commit(stream, [] {});
  });

  stint::digester digests{gpu};
  digests.start(state, stream);
  gives<std::uint64_t>(digests.result());
  const stint::checkpointer<stint::cuda> checkpoints{stint::directory_store{"run"}, {}, gpu};
  stream.synchronize();
}
