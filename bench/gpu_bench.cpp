// Times stint's GPU path beside bare CUDA and NCCL, in turn. Start it with `stint run`. It prints
// one JSON line of seconds.
//
//   gpu_bench snapshot|step|collectives MIB STEP_SECONDS ROUNDS
#include <cublas_v2.h>
#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "common/backend.hpp"

namespace {

using stint::detail::time_taken;
using samples = std::map<std::string, std::vector<double>>;

struct settings {
  std::size_t bytes;
  stint::seconds step;
  int rounds;
  stint::options job = stint::options::from_environment();
  stint::cuda gpu = stint::cuda::for_local_rank(job.local_rank);
};

void require(bool holds, const char* call) {
  if (!holds) throw stint::error{std::string{call} + " failed"};
}

/// A state of 256 tensors of uneven sizes.
struct large_state {
  explicit large_state(const settings& given) : memory{given.gpu, given.bytes} {
    constexpr std::size_t tensors = 256;
    const auto edge = [&](std::size_t i) { return given.bytes / tensors / tensors * i * i; };
    for (std::size_t i = 0; i < tensors; ++i) {
      state.add(std::to_string(i), stint::view{memory}.slice(edge(i), edge(i + 1) - edge(i)));
    }
  }

  stint::buffer<std::uint8_t> memory;
  stint::state state;
};

/// From the call to `save` until the state may change again, beside one copy of it all.
samples time_snapshots(const settings& given) {
  large_state model{given};
  stream_type stream{given.gpu};
  const auto pinned = given.gpu.allocate_host(given.bytes);
  stint::checkpointer saver{stint::directory_store{given.job.run_dir}, {.keep = 2}, given.gpu};
  saver.reserve(model.state, {});
  samples times;
  for (int round = 0; round <= given.rounds; ++round) {
    const auto bare = time_taken([&] {
      given.gpu.copy(pinned.get(), model.memory.data(), given.bytes, stream);
      stream.synchronize();
    });
    const auto ours = time_taken([&] { saver.save(model.state, {}, {1, round}, stream).wait(); });
    saver.flush();
    if (round == 0) continue;
    times["bare"].push_back(bare.count());
    times["stint"].push_back(ours.count());
  }
  return times;
}

/// BF16 products that keep the GPU busy for about one step.
class gemm_load {
 public:
  gemm_load(const settings& given, stream_type& stream)
      : side_{given.bytes >= std::size_t{1} << 30U ? 8192 : 64}, matrices_{given.gpu, 2 * area()} {
    matrices_.write(stream, [](auto all) {
      for (std::size_t i = 0; auto& each : all) {
        each = stint::bfloat16{float(stint::detail::scramble(++i) % 255) / 128 - 1};
      }
    });
    cublasHandle_t handle = nullptr;
    require(cublasCreate(&handle) == CUBLAS_STATUS_SUCCESS, "cublasCreate");
    cublas_.reset(handle, cublasDestroy);
    cublasSetStream(handle, stream.native_handle());
    for (int attempt = 0; attempt < 4; ++attempt) {
      const auto took = time_taken([&] { enqueue(), stream.synchronize(); });
      products_ = std::max(1, static_cast<int>(products_ * (given.step / took)));
    }
  }

  void enqueue() const {
    const float one = 1;
    const float zero = 0;
    auto* in = matrices_.data();
    for (int i = 0; i < products_; ++i) {
      require(cublasGemmStridedBatchedEx(
                  cublas_.get(), CUBLAS_OP_T, CUBLAS_OP_N, side_, side_, side_, &one, in,
                  CUDA_R_16BF, side_, 0, in, CUDA_R_16BF, side_, 0, &zero, in + area(), CUDA_R_16BF,
                  side_, 0, 1, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT) == CUBLAS_STATUS_SUCCESS,
              "a product");
    }
  }

 private:
  std::size_t area() const { return std::size_t(side_) * std::size_t(side_); }

  int side_;
  device_array<stint::bfloat16> matrices_;
  std::shared_ptr<cublasContext> cublas_;
  int products_ = 8;
};

/// Steps that begin with a snapshot, beside steps during which nothing is saved or written.
samples time_steps(const settings& given) {
  large_state model{given};
  stream_type stream{given.gpu};
  const gemm_load load{given, stream};
  stint::checkpointer saver{stint::directory_store{given.job.run_dir}, {.keep = 2}, given.gpu};
  saver.reserve(model.state, {});
  const auto step = [&] { load.enqueue(), stream.synchronize(); };
  samples times;
  for (int round = 0; round < given.rounds; ++round) {
    step();  // So that both begin at the GPU's working temperature.
    times["bare"].push_back(time_taken(step).count());
    times["stint"].push_back(time_taken([&] {
                               const auto copy = saver.save(model.state, {}, {1, round}, stream);
                               step();
                             }).count());
    saver.flush();
  }
  return times;
}

/// Back-to-back all-reduces, beside the same on a blocking communicator with no stint in between.
samples time_collectives(const settings& given) {
  const auto rank = given.job.local_rank;
  const auto setup = stint::bootstrap_through(stint::directory_store{given.job.run_dir + "/meet"},
                                              rank, given.job.ranks);
  stream_type stream{given.gpu};
  const stint::buffer<float> data{given.gpu, given.bytes / sizeof(float)};
  stint::nccl world{setup, given.gpu};

  ncclUniqueId id{};
  const auto id_bytes = std::as_writable_bytes(std::span{&id, 1});
  if (rank == 0) ncclGetUniqueId(&id);
  stint::detail::from_hex(setup.exchange(stint::detail::to_hex(id_bytes)).at(0), id_bytes);
  ncclConfig_t blocking = NCCL_CONFIG_INITIALIZER;
  ncclComm_t bare = nullptr;
  require(ncclCommInitRankConfig(&bare, setup.size, id, rank, &blocking) == ncclSuccess, "NCCL");

  const auto time_calls = [&](const std::function<void()>& call) {
    constexpr int calls = 20;
    setup.exchange("");
    call();  // It lines the ranks up.
    stream.synchronize();
    return time_taken([&] {
             for (int i = 0; i < calls; ++i) call();
             stream.synchronize();
           }).count() /
           calls;
  };
  samples times;
  for (int round = 0; round < given.rounds; ++round) {
    times["bare"].push_back(time_calls([&] {
      require(ncclAllReduce(data.data(), data.data(), data.size(), ncclFloat32, ncclSum, bare,
                            stream.native_handle()) == ncclSuccess,
              "ncclAllReduce");
    }));
    times["stint"].push_back(time_calls([&] { world.all_reduce(data, stream); }));
    world.wait();
  }
  setup.exchange("");
  ncclCommAbort(bare);
  return times;
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const std::map<std::string, samples (*)(const settings&)> measures{
        {"snapshot", time_snapshots}, {"step", time_steps}, {"collectives", time_collectives}};
    if (argc != 5 || !measures.contains(argv[1])) {
      throw stint::config_error{"usage: snapshot|step|collectives MIB STEP_SECONDS ROUNDS"};
    }
    const settings given{std::stoul(argv[2]) << 20U, stint::seconds{std::stod(argv[3])},
                         std::stoi(argv[4])};
    auto times = measures.at(argv[1])(given);
    if (given.job.local_rank != 0) return;
    cudaDeviceProp gpu{};
    cudaGetDeviceProperties(&gpu, given.gpu.ordinal());
    fmt::print("{{\"gpu\": \"{}\", \"bare\": [{}], \"stint\": [{}]}}\n", +gpu.name,
               fmt::join(times["bare"], ", "), fmt::join(times["stint"], ", "));
  });
}
