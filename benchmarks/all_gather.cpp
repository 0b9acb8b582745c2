// Prints the microseconds of an all-gather of 64 bytes from each rank, which is the latency of a
// link as a token sees it. It uses MPI alone, so that it checks the library's times from outside.

#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <vector>

int main(int argc, char** argv) {
  constexpr int kBytes = 64;
  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  std::vector<char> own(kBytes);
  std::vector<char> all(own.size() * size);
  std::vector<double> seconds(1001);
  for (double& each : seconds) {
    const double start = MPI_Wtime();
    // Ranks that are out of phase wait in every other call, so two calls are timed together.
    for (int call = 0; call < 2; ++call)
      MPI_Allgather(own.data(), kBytes, MPI_BYTE, all.data(), kBytes, MPI_BYTE, MPI_COMM_WORLD);
    each = (MPI_Wtime() - start) / 2;
  }
  std::sort(seconds.begin(), seconds.end());
  if (rank == 0) std::printf("%.1f\n", seconds[seconds.size() / 2] * 1e6);
  return MPI_Finalize();
}
