// Frozen: the LibTorch adapter, as the manual of release 0.1 shows it.
#include <stint/adapters/libtorch.hpp>
#include <stint/adapters/libtorch_tensors.hpp>
#include <stint/stint.hpp>

#include "gives.hpp"

#ifdef ON_NCCL
#include <stint/adapters/libtorch_cuda.hpp>
using backend = stint::nccl;
#else
using backend = stint::host;
#endif

inline void train(stint::job<backend>& job, stint::generation<backend>& gen,
                  torch::nn::Sequential& model, const torch::Tensor& loss) {
  gives<torch::Device>(stint::libtorch::device_of(job.device()));
  torch::optim::AdamW optimizer{model->parameters(), 3e-3};
  stint::libtorch::replica<backend> replica{job, *model, optimizer};
  stint::sampler sampler{/*samples=*/1000, /*seed=*/1};
  sampler.add_to(replica.state());
  replica.restore(gen);
  const double total = replica.sum_gradients(gen, loss);
  gives<bool>(replica.commit(gen, [&] { optimizer.step(); }, {.loss = total}));
}

inline void use_tensors(stint::state& state, const torch::Tensor& tensor) {
  gives<stint::view>(stint::libtorch::view_of(tensor));
  gives<stint::dtype>(stint::libtorch::to_dtype(tensor.scalar_type()));
  stint::libtorch::add(state, "norm", tensor, {.split_over = {"pipeline"}});
}
