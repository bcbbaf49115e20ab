// A trainer that sums its gradient as GPU frameworks do. The first argument is the number of steps,
// and the second the way:
//
//   graph    a reducer, captured once in each generation and replayed
//   adopted  a communicator of its own that it hands in
//   foreign  a communicator of its own that stint never sees
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "graph.hpp"
#include "programs/sample_sum.hpp"
#include "raw_nccl.hpp"

namespace {

using generation = stint::generation<stint::nccl>;

/// Raw NCCL, made safe to abort from another thread.
class foreign_communicator {
 public:
  explicit foreign_communicator(generation& gen)
      : comm_{test::begin_own_communicator(gen.world())},
        watch_{gen.watch({"raw NCCL", [this] { return problem(); }, [this] { abort(); }})} {
    await_ready();
  }

  foreign_communicator(const foreign_communicator&) = delete;
  foreign_communicator& operator=(const foreign_communicator&) = delete;

  ~foreign_communicator() {
    watch_.reset();
    abort();
  }

  void sum(std::uint64_t* number, cudaStream_t stream) {
    if (const std::scoped_lock lock{mutex_}; comm_ != nullptr) {
      ncclAllReduce(number, number, 1, ncclUint64, ncclSum, comm_, stream);
    }
    await_ready();
  }

 private:
  ncclResult_t state() {
    const std::scoped_lock lock{mutex_};
    auto status = ncclSuccess;
    if (comm_ != nullptr) ncclCommGetAsyncError(comm_, &status);
    return status;
  }

  void await_ready() {
    while (state() == ncclInProgress) std::this_thread::yield();
  }

  std::optional<std::string> problem() {
    const auto status = state();
    if (status == ncclSuccess || status == ncclInProgress) return std::nullopt;
    return ncclGetErrorString(status);
  }

  void abort() {
    const std::scoped_lock lock{mutex_};
    if (comm_ != nullptr) ncclCommAbort(std::exchange(comm_, nullptr));
  }

  std::mutex mutex_;
  ncclComm_t comm_;
  stint::registration watch_;
};

void train(generation& gen, sample_sum& model, std::int64_t steps, const std::string& way) {
  const auto loop = [&](const std::function<void()>& sum_gradient) {
    while (gen.steps_remain(steps)) {
      std::this_thread::sleep_for(sample_sum::step_time());
      model.backward(gen.mesh());
      sum_gradient();
      gen.commit(model.stream, [&] { model.update(); });
    }
    model.check(steps);
    gen.finish();
  };
  gen.restore(model.state);
  model.check(gen.step());
  if (way == "graph") {
    stint::reducer reducer{gen.world(), {model.gradient.view()}};
    std::optional<test::graph> sum;
    const auto hook = gen.world().on_release([&] { sum.reset(); });
    sum.emplace(model.stream, [&] { reducer.finish(model.stream); });
    gen.record("capture", {});
    loop([&] { gen.world().replay(model.stream, [&] { sum->replay(); }); });
  } else if (way == "adopted") {
    auto own = gen.world().adopt(test::begin_own_communicator(gen.world()));
    stream_type side{gen.world().device()};  // Commit has to wait for it unasked.
    loop([&] {
      model.stream.synchronize();
      own.all_reduce(model.gradient.view(), side);
    });
  } else {
    foreign_communicator own{gen};
    loop([&] { own.sum(model.gradient.data(), model.stream.native_handle()); });
  }
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    if (argc != 3) throw stint::config_error{"give the number of steps and the way to sum"};
    const auto options = stint::options::from_environment();
    const auto gpu = stint::cuda::for_local_rank(options.local_rank);
    sample_sum model{gpu};
    stint::job<stint::nccl> job{options, gpu};
    while (auto gen = job.join()) try {
        train(*gen, model, std::stoll(argv[1]), argv[2]);
      } catch (const stint::regroup&) {  // NOLINT(bugprone-empty-catch): join again.
      }
  });
}
