// Times Open MPI's collectives as host.cpp times stint's, and prints one JSON line.
#include <mpi.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "timing.hpp"

namespace {

/// In huge pages, as a `stint::buffer` is.
float* zeros() {
  constexpr auto bytes = bench::most_floats * sizeof(float);
  auto* data = static_cast<float*>(std::aligned_alloc(std::size_t{2} << 20U, bytes));
  ::madvise(data, bytes, MADV_HUGEPAGE);
  std::fill_n(data, bench::most_floats, 0.0F);
  return data;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm world = MPI_COMM_WORLD;
  MPI_Datatype type = MPI_FLOAT;
  int rank = 0;
  int size = 1;
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &size);
  float* in = zeros();
  float* out = zeros();
  const void* root_in_place = rank == 0 ? MPI_IN_PLACE : in;
  const auto line = bench::time_collectives(
      {{"all_reduce",
        [&](auto n) { MPI_Allreduce(MPI_IN_PLACE, in, int(n), type, MPI_SUM, world); }},
       {"reduce_scatter",
        [&](auto n) { MPI_Reduce_scatter_block(in, out, int(n) / size, type, MPI_SUM, world); }},
       {"all_gather",
        [&](auto n) { MPI_Allgather(in, int(n) / size, type, out, int(n) / size, type, world); }},
       {"all_to_all",
        [&](auto n) { MPI_Alltoall(in, int(n) / size, type, out, int(n) / size, type, world); }},
       {"broadcast", [&](auto n) { MPI_Bcast(in, int(n), type, 0, world); }},
       {"reduce", [&](auto n) { MPI_Reduce(root_in_place, in, int(n), type, MPI_SUM, 0, world); }},
       {"gather",
        [&](auto n) { MPI_Gather(in, int(n) / size, type, out, int(n) / size, type, 0, world); }},
       {"send_receive",
        [&](auto n) {
          MPI_Sendrecv(in, int(n), type, (rank + 1) % size, 0, out, int(n), type,
                       (rank + size - 1) % size, 0, world, MPI_STATUS_IGNORE);
        }}},
      [&](double seconds) {
        MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, world);
        return seconds;
      });
  if (rank == 0) std::cout << line << '\n';
  MPI_Finalize();
}
