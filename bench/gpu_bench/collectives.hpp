#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <utility>

#include "gemm_load.hpp"
#include "settings.hpp"

// What a job adds to a collective and to a step, beside NCCL as a program without stint uses it.
namespace gpu_bench {

/// A blocking communicator of all the job's ranks, of which stint knows nothing.
class bare_communicator {
 public:
  explicit bare_communicator(const stint::options& job)
      : meeting_{stint::bootstrap_through(stint::directory_store{job.run_dir + "/bare"},
                                          job.local_rank, job.ranks)} {
    ncclUniqueId id{};
    const auto id_bytes = std::as_writable_bytes(std::span{&id, 1});
    if (meeting_.rank == 0) require(ncclGetUniqueId(&id) == ncclSuccess, "ncclGetUniqueId");
    stint::detail::from_hex(meeting_.exchange(stint::detail::to_hex(id_bytes)).at(0), id_bytes);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    require(
        ncclCommInitRankConfig(&comm_, meeting_.size, id, meeting_.rank, &config) == ncclSuccess,
        "ncclCommInitRankConfig");
  }

  void all_reduce(const stint::buffer<float>& data, stream_type& stream) const {
    require(ncclAllReduce(data.data(), data.data(), data.size(), ncclFloat32, ncclSum, comm_,
                          stream.native_handle()) == ncclSuccess,
            "ncclAllReduce");
  }

  /// Collective. The stream must be idle.
  void close() {
    meeting_.exchange("");
    ncclCommAbort(std::exchange(comm_, nullptr));
  }

 private:
  stint::bootstrap meeting_;
  ncclComm_t comm_ = nullptr;
};

/// One way to make a step: "bare" or "stint".
struct side {
  std::string name;
  std::function<void()> all_reduce;
  std::function<void()> end_step;
};

/// Inside one job, lets `measure` take samples of the two sides in the order AB, BA, AB, ..., so
/// that a drift of the machine falls on both alike.
inline samples interleave(const settings& given, stream_type& stream,
                          const std::function<void(const side&, samples&)>& measure) {
  const stint::buffer<float> data{given.gpu, given.bytes / sizeof(float)};
  stint::state state;
  std::int64_t steps = 0;
  state.add_small("steps", steps);
  samples times;
  stint::job<stint::nccl>{given.job, given.gpu}.run([&](auto& gen) {
    gen.restore(state);
    bare_communicator bare{given.job};
    std::array sides{
        side{"bare", [&] { bare.all_reduce(data, stream); }, [&] { stream.synchronize(); }},
        side{"stint", [&] { gen.world().all_reduce(data, stream); },
             [&] { gen.commit(stream, [&] { ++steps; }); }}};
    for (int round = 0; round <= given.rounds; ++round) {
      for (const auto& each : sides) measure(each, times);
      if (round == 0) times.clear();
      std::swap(sides[0], sides[1]);
    }
    bare.close();
  });
  return times;
}

/// Steps of GEMMs and an all-reduce. The GPU's clock makes the GEMMs' time wander by more than a
/// job costs, so each step also gives that time, as "NAME_gemms".
inline samples time_steps(const settings& given) {
  stream_type stream{given.gpu};
  const gemm_load load{given, stream};
  const stint::cuda::stamp begun{given.gpu};
  const stint::cuda::stamp multiplied{given.gpu};
  return interleave(given, stream, [&](const side& way, samples& times) {
    const auto took = time_taken([&] {
      begun.record(stream);
      load.enqueue();
      multiplied.record(stream);
      way.all_reduce();
      way.end_step();
    });
    times[way.name].push_back(took.count());
    times[way.name + "_gemms"].push_back(multiplied.since(begun).count());
  });
}

/// The host's time in each call of a burst of all-reduces. A burst is too short to fill one of
/// CUDA's or NCCL's queues, so no call waits for the GPU or for a peer.
inline samples time_enqueuing(const settings& given) {
  constexpr int burst = 16;
  stream_type stream{given.gpu};
  return interleave(given, stream, [&](const side& way, samples& times) {
    for (int call = 0; call < burst; ++call) {
      times[way.name].push_back(time_taken(std::cref(way.all_reduce)).count());
    }
    way.end_step();
  });
}

}  // namespace gpu_bench
