// Counts on MPI's ranks. MPI ends a job that loses a process; the same command then resumes it from
// its last checkpoint.
//
//   STINT_RUN_DIR=runs/mpi STINT_CHECKPOINT_EVERY=100 mpirun -n 4 build/bin/minimal_mpi
#include <array>
#include <iostream>
#include <stint/comm/mpi.hpp>
#include <stint/stint.hpp>
#include <thread>

int main(int argc, char** argv) {
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threads);
  const int status = stint::guarded_main([] {
    std::array<std::int64_t, 1> total{};
    std::array<std::int64_t, 1> count{};
    stint::cpu::stream stream;
    stint::state state;
    state.add("total", total);

    stint::job<stint::mpi> job{stint::options::from_environment()};
    job.run([&](auto& gen) {
      gen.restore(state);
      while (gen.steps_remain(1000)) {
        std::this_thread::sleep_for(std::chrono::milliseconds{10});
        const auto [begin, end] = gen.mesh().along("data").share_of(gen.step() + 1);
        count[0] = end - begin;
        gen.world().all_reduce(count, stream);
        gen.commit(stream, [&] { total[0] += count[0]; });
      }
      if (gen.is_coordinator())
        std::cout << "1 + ... + " << gen.step() << " = " << total[0] << '\n';
    });
  });
  if (status == stint::exit_status::success) MPI_Finalize();  // It would wait for the others.
  return status;
}
