#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>

#include "gemm_load.hpp"
#include "settings.hpp"

// What it costs to copy a large state off the GPU, for a snapshot or for a checkpoint.
namespace gpu_bench {

/// One rank's shard, as tensors of uneven sizes. A job takes snapshots of such a state.
struct large_state {
  explicit large_state(const settings& given) : memory{given.gpu, given.bytes} {
    constexpr std::size_t tensors = 150;
    const auto edge = [&](std::size_t i) { return given.bytes / 4 * i * i / tensors / tensors; };
    const stint::view words{memory.data(), given.bytes / 4, stint::dtype::f32};
    for (std::size_t i = 0; i < tensors; ++i) {
      const auto count = edge(i + 1) - edge(i);
      const stint::flat_range all{0, static_cast<std::int64_t>(count)};
      state.add(std::to_string(i), words.slice(edge(i), count),
                {.shape = {all.end}, .region = all, .split_over = {"data"}});
    }
  }

  stint::buffer<std::byte> memory;
  stint::state state;
};

/// Times a real job's steps with and without a snapshot beside them. A round has three steps:
///
///  1. The first runs beside the snapshot that the commit before it has begun.
///  2. The second's commit waits until that snapshot is secured.
///  3. The third runs alone, and its commit begins the next snapshot.
///
/// A step is timed from one update to the next, which covers both beginning a snapshot and waiting
/// for its copy.
class snapshot_rounds {
 public:
  using work = std::function<void()>;

  /// The options under which a job keeps to that order.
  static stint::options scheduled(stint::options options) {
    options.snapshots = true;
    options.snapshot_every = options.replicate_every = steps;
    options.max_lost_steps = 2 * steps - 1;
    return options;
  }

  snapshot_rounds(stint::generation<stint::nccl>& gen, stream_type& stream)
      : gen_{&gen}, stream_{&stream} {}

  /// Gives the seconds of the steps that do `beside` and `alone`. The second step does `beside`
  /// too, which keeps the GPU at its working temperature.
  std::pair<double, double> run(const work& beside, const work& alone) {
    const double first = step(beside);
    step(beside);
    return {first, step(alone)};
  }

 private:
  static constexpr int steps = 3;

  double step(const work& enqueue) {
    const auto before = updated_;
    enqueue();
    gen_->commit(*stream_, [&] { updated_ = stint::detail::clock::now(); });
    return stint::seconds{updated_ - before}.count();
  }

  stint::generation<stint::nccl>* gen_;
  stream_type* stream_;
  stint::detail::instant updated_;
};

/// A snapshot beside one pinned copy of the same bytes. Then, unless the step is 0 s, a step of
/// GEMMs with and without a snapshot. One job does both, since pinning its memory takes long.
inline samples time_snapshots(const settings& given) {
  large_state model{given};
  stream_type stream{given.gpu};
  stint::job<stint::nccl> job{snapshot_rounds::scheduled(given.job), given.gpu};
  const auto pinned = given.gpu.allocate_host(given.bytes);
  samples times;
  job.run([&](auto& gen) {
    gen.restore(model.state);
    snapshot_rounds schedule{gen, stream};
    const auto nothing = [] {};
    double bare = 0;
    const auto copy_all = [&] {
      bare = time_taken([&] {
               given.gpu.copy(pinned.get(), model.memory.data(), given.bytes, stream);
               stream.synchronize();
             }).count();
    };
    schedule.run(nothing, copy_all);
    for (int round = 0; round < given.rounds; ++round) {
      times["snapshot"].push_back(schedule.run(nothing, copy_all).first);
      times["pinned_copy"].push_back(bare);
    }
    if (given.step == stint::seconds{0}) return;

    const gemm_load load{given, stream};
    const auto multiply = [&] { load.enqueue(); };
    schedule.run(nothing, multiply);
    for (int round = 0; round < given.rounds; ++round) {
      const auto [beside, alone] = schedule.run(multiply, multiply);
      times["step_beside"].push_back(beside);
      times["step_alone"].push_back(alone);
    }
  });
  return times;
}

/// A directory that writes no shard, so that no round waits for a disk. A save that reads its shard
/// back gets it from the staging area.
struct discarding_store : stint::directory_store {
  using directory_store::directory_store;

  bool create_streaming(const std::string& /*key*/, std::span<const std::byte> bytes,
                        const stint::arrival& await) const {
    await(bytes.size());
    *shard = bytes;
    return true;
  }

  std::optional<std::uint64_t> size(const std::string& key) const {
    return key.ends_with(".safetensors") ? shard->size() : directory_store::size(key);
  }

  std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                  std::span<std::byte> into) const {
    if (!key.ends_with(".safetensors")) return directory_store::read(key, offset, into);
    std::ranges::copy(shard->subspan(offset, into.size()), into.begin());
    return into.size();
  }

  std::shared_ptr<std::span<const std::byte>> shard =
      std::make_shared<std::span<const std::byte>>();
};

/// How long a save blocks the training thread: in the call, and a step later until the state may
/// change again.
inline samples time_saves(const settings& given) {
  large_state model{given};
  stream_type stream{given.gpu};
  stint::checkpointer saver{discarding_store{given.job.run_dir}, {}, given.gpu};
  saver.reserve(model.state, {});
  samples times;
  for (int round = 0; round <= given.rounds; ++round) {
    const auto begun = stint::detail::clock::now();
    auto copy = saver.save(model.state, {}, {1, round}, stream);
    auto stall = stint::detail::elapsed_since(begun);
    std::this_thread::sleep_for(given.step);
    stall += time_taken([&] { copy.wait(); });
    saver.flush();
    if (round > 0) times["stall"].push_back(stall.count());
  }
  return times;
}

}  // namespace gpu_bench
