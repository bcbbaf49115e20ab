// The minimal example with its state on GPUs.
#include <array>
#include <iostream>
#include <stint/comm/nccl.hpp>
#include <stint/stint.hpp>

constexpr int batch = 64;

__global__ void find_gradient(const float* weights, const std::uint64_t* samples, std::size_t count,
                              float* gradient) {
  gradient[0] = gradient[1] = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const float x = static_cast<float>(samples[i]) / 1000;
    const float error = weights[0] * x + weights[1] - (3 * x + 1);
    gradient[0] += error * x / batch;
    gradient[1] += error / batch;
  }
}

__global__ void descend(float* weights, const float* gradient) {
  weights[threadIdx.x] -= 0.5F * gradient[threadIdx.x];
}

int main() {
  return stint::guarded_main([] {
    const auto options = stint::options::from_environment();
    const auto gpu = stint::cuda::for_local_rank(options.local_rank);
    stint::cuda::stream stream{gpu};
    stint::buffer<float> weights{gpu, 2};
    stint::buffer<float> gradient{gpu, 2};
    stint::buffer<std::uint64_t> samples{gpu, batch};
    stint::sampler sampler{/*samples=*/1000, /*seed=*/1};
    std::array<float, 2> line{};
    gpu.copy(weights.data(), line.data(), sizeof line, stream);
    stream.synchronize();

    stint::state state;
    state.add("weights", weights);
    sampler.add_to(state);

    stint::job<stint::nccl> job{options, gpu};
    job.run([&](auto& gen) {
      gen.restore(state);
      while (gen.steps_remain(2000)) {
        const auto mine = sampler.next(batch, gen.batch_share());
        gpu.copy(samples.data(), mine.data(), mine.size() * sizeof(std::uint64_t), stream);
        find_gradient<<<1, 1, 0, stream.native_handle()>>>(weights.data(), samples.data(),
                                                           mine.size(), gradient.data());
        gen.group("data").all_reduce(gradient, stream);
        gen.commit(stream, [&] {
          descend<<<1, 2, 0, stream.native_handle()>>>(weights.data(), gradient.data());
        });
      }
      gpu.copy(line.data(), weights.data(), sizeof line, stream);
      stream.synchronize();
      if (gen.is_coordinator()) std::cout << "y = " << line[0] << "x + " << line[1] << '\n';
    });
  });
}
