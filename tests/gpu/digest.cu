#include "digest.hpp"

#include <stint/device/cuda_digest.cuh>

stint::cuda gpu_with_digests(const stint::cuda& gpu) { return stint::with_digests(gpu); }

std::uint64_t digest_on_gpu(const stint::state& whole, const stint::cuda& gpu,
                            stint::cuda::stream& stream) {
  stint::digester digests{gpu};
  digests.start(whole, stream);
  return digests.result();
}
