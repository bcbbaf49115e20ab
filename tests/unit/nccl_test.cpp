#include <cstdlib>
#include <iostream>

#include <stint/comm/nccl.hpp>

#include "comm_conformance.hpp"

template class stint::job<stint::nccl>;
template class stint::generation<stint::nccl>;
template class stint::reducer<stint::nccl>;
template class stint::checkpointer<stint::cuda>;

namespace {

int gpus_or_skip() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess && count > 0) return count;
  std::cout << "skipped: there is no GPU" << std::endl;  // NOLINT(performance-avoid-endl)
  std::_Exit(77);
}

}  // namespace

TEST_CASE("the NCCL backend conforms, with a rank on each GPU") {
  const int size = std::min(gpus_or_skip(), 8);
  const test::scratch_dir dir;
  test::on_ranks(size, [&](int rank) {
    stint::nccl comm{stint::bootstrap_through(dir.store(), rank, size),
                     stint::cuda::for_local_rank(rank)};
    test::conformance{comm}.run();
  });
}
