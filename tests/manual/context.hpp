#pragma once

// What the manual's snippets take for granted. They are compiled, but not linked.

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <random>
#include <stint/data/data_loader.hpp>
#include <stint/parallel/expert_dispatch.hpp>
#include <stint/parallel/pipeline.hpp>
#include <stint/stint.hpp>
#include <stint/store/encrypted.hpp>
#include <stint/topology/slot.hpp>
#include <string>
#include <vector>

using namespace std::chrono_literals;

#ifdef ON_NCCL
#include <stint/comm/nccl.hpp>

#include "../doubles/kernels.hpp"  // So that a C++ compiler takes a kernel.

using backend = stint::nccl;

struct my_graph {
  void launch(stint::cuda::stream& on);
};

extern stint::cuda gpu;
extern stint::nccl comm;
extern cudaStream_t framework_stream;
extern ncclComm_t framework_comm;
extern float *in, *out;
extern std::size_t count;
my_graph capture(stint::cuda::stream& on, const std::function<void()>& work);
std::optional<std::string> my_last_error();
void make_my_kernels_return();
#else
using backend = stint::host;
#endif

struct my_model {
  void tune_kernels(std::int64_t usual_share);
  void backward(const std::function<void(std::size_t)>& on_gradient);
};

struct my_dispatcher {
  explicit my_dispatcher(backend& ranks);
  void dispatch(stint::stream_of<backend>& on);
  void combine(stint::stream_of<backend>& on);
  std::optional<std::string> last_error();
  void abort();
};

extern stint::view choices, token_rows, choice_rows, choice_gradients;
void stage_forward(const stint::stage_work& work);
void stage_backward(const stint::stage_work& work);
void expert_forward(const stint::expert_work& work);
void expert_backward(const stint::expert_work& work);

extern stint::options options;
extern stint::job<backend> job;
extern stint::generation<backend> gen;
extern backend group;
extern stint::stream_of<backend> stream;
extern stint::reducer<backend> reducer;
extern stint::state state, weights;
extern stint::sampler sampler;
extern stint::data_loader loader;
extern stint::any_store store, inner;
extern stint::wrapping_key new_key, old_key;
extern stint::box queries, keys, values;
extern std::vector<stint::topology::slot> slots;
extern std::vector<stint::view> gradients;
extern std::vector<float> gradient, bias, table, mine, moments, gain;
extern void *packed, *scales;
extern std::vector<std::int64_t> sums;
extern std::vector<std::uint64_t> samples;
extern std::mt19937 engine;
extern my_model model;
extern std::int64_t step, steps, batch, rows, columns, width, first, begin, end;
extern int rank, size, local_rank, local_size;
extern double loss, usual, norm, tokens;

void forward_backward(const std::vector<std::uint64_t>& share = {});
void backward();
void update();
void forward_layer(const stint::gathered_unit& layer);
void backward_layer(const stint::gathered_unit& layer);
void draw_weights(const stint::parameter_shard& shard);
void step_optimizer(const stint::parameter_shard& shard);
void evaluate();
std::vector<float> gradient_of(std::uint64_t sample);
stint::any_store make_my_store();
