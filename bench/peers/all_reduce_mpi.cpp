// Times Open MPI's fp32 all-reduce as all_reduce.cpp times stint's. It prints one JSON line.
#include <mpi.h>

#include <algorithm>
#include <iostream>
#include <vector>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (const auto* separator = "{"; const int bytes : {4 << 10, 1 << 20, 64 << 20}) {
    std::vector<float> data(static_cast<std::size_t>(bytes) / sizeof(float));
    std::vector<double> times(bytes > (8 << 20) ? 15 : 300);
    for (auto& each : times) {
      const double start = MPI_Wtime();
      MPI_Allreduce(MPI_IN_PLACE, data.data(), bytes / 4, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      each = MPI_Wtime() - start;
    }
    std::ranges::sort(times);
    double median = times[times.size() / 2];
    MPI_Allreduce(MPI_IN_PLACE, &median, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0) std::cout << separator << '"' << bytes << "\": " << median;
    separator = ", ";
  }
  if (rank == 0) std::cout << "}\n";
  MPI_Finalize();
}
