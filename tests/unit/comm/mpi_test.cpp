// system/clusters/test_launchers.py starts it under mpirun.
#define DOCTEST_CONFIG_IMPLEMENT
#include <stint/comm/mpi.hpp>

#include <stint/testing/communicator_checks.hpp>
#include "support.hpp"

TEST_CASE("an adopted communicator conforms") {
  auto world = stint::mpi::adopt(MPI_COMM_WORLD);
  CHECK_NOTHROW(stint::testing::check_collectives(world));
}

TEST_CASE("what is adopted stays its owner's") {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  std::array<std::int32_t, 1> members{1};
  {
    stint::cpu::stream stream;
    auto adopted = stint::mpi::adopt(half);
    CHECK(adopted.rank() == rank / 2);
    adopted.all_reduce(members, stream);
    adopted.wait();
  }
  int size = 0;
  CHECK(MPI_Comm_size(half, &size) == MPI_SUCCESS);
  CHECK(members[0] == size);
  MPI_Comm_free(&half);
  CHECK_FAILS(stint::config_error, "MPI_COMM_NULL", stint::mpi::adopt(half));
}

TEST_CASE("a transfer whose ends disagree is an error") {
  auto world = stint::mpi::adopt(MPI_COMM_WORLD);
  if (world.size() < 2 || world.rank() > 1) return;
  stint::cpu::stream stream;
  std::vector<float> data(world.rank() == 0 ? 3 : 2);
  if (world.rank() == 0) {
    world.send(data, 1, stream);
    return world.wait();
  }
  world.receive(data, 0, stream);
  CHECK_FAILS(stint::config_error, "rank 0 sent more than this rank expected", world.wait());
}

TEST_CASE("a call that its peer never answers runs out of time") {
  auto world = stint::mpi::adopt(MPI_COMM_WORLD, {.timeout = stint::seconds{0.2}});
  if (world.size() < 2 || world.rank() != 0) return;
  stint::cpu::stream stream;
  static std::array<float, 1> never{};
  world.receive(never, 1, stream);
  CHECK_THROWS_AS(world.wait(), stint::regroup);
}

int main(int argc, char** argv) {
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threads);
  const int status = doctest::Context{argc, argv}.run();
  MPI_Finalize();
  return status;
}
