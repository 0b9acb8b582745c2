#pragma once

// What --mpi does. Without MPI, the program is built with no such job.

#include <bigtorch/error.h>
#include <bigtorch/ranks/ranks.h>

#include <functional>

#ifdef BIGTORCH_WITH_MPI
#include <ATen/Parallel.h>
#include <bigtorch/ranks/mpi.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <sstream>
#endif

namespace generate {

using RankWork = std::function<void(const bigtorch::Ranks&)>;

#ifdef BIGTORCH_WITH_MPI

/// LibTorch's threads spin, so ranks on one host must not have more of them than it has cores.
inline void divide_cores_of_host() {
  MPI_Comm host = MPI_COMM_NULL;
  int neighbours = 1;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_size(host, &neighbours);
  MPI_Comm_free(&host);
  if (std::getenv("OMP_NUM_THREADS") != nullptr) return;
  const auto cores = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  at::set_num_threads(std::clamp(cores / neighbours, 1, at::get_num_threads()));
}

/// Runs `work` as one rank of the MPI job. Only the first rank prints, until an error ends it.
inline void run_as_rank(const RankWork& work) {
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
  const auto finalize = c10::make_scope_exit([] { MPI_Finalize(); });
  const bigtorch::Ranks ranks = bigtorch::mpi_ranks(MPI_COMM_WORLD);
  divide_cores_of_host();
  std::stringbuf unseen;
  const auto restore = c10::make_scope_exit([out = std::cout.rdbuf(), err = std::cerr.rdbuf()] {
    std::cout.rdbuf(out);
    std::cerr.rdbuf(err);
  });
  if (ranks.rank() > 0) {
    std::cout.rdbuf(&unseen);
    std::cerr.rdbuf(&unseen);
  }
  try {
    work(ranks);
  } catch (const std::exception& error) {
    ranks.close(error.what());
    throw;
  }
}

/// MPICH's ranks wait for ever for one that leaves before MPI_Init. So a process that was given
/// --mpi and got no further than its command line still joins the job, and ends it.
inline void end_job_unless_joined(int argc, char** argv) {
  int has_joined = 0;
  MPI_Initialized(&has_joined);
  if (has_joined != 0 || std::count(argv, argv + argc, std::string("--mpi")) == 0) return;
  run_as_rank([](const bigtorch::Ranks& ranks) { ranks.close("see its command line"); });
}

#else

inline void end_job_unless_joined(int /*argc*/, char** /*argv*/) {}

inline void run_as_rank(const RankWork& /*work*/) {
  throw bigtorch::Error("--mpi needs a build that found MPI");
}

#endif

}  // namespace generate
