#pragma once

// Ranks over MPI. The program links MPI itself.

#include <chrono>

#include "bigtorch/detail/ranks/mpi_link.h"

namespace bigtorch {

/// Options for mpi_ranks.
struct MpiOptions {
  /// How long a rank waits for the others in one call. After that it throws RanksError, and its
  /// MPI_Finalize ends the whole job.
  std::chrono::duration<double> timeout = std::chrono::minutes(30);
};

/// The ranks of a communicator. All of them call this after MPI_Init, and later calls return the
/// same handle. Its messages never meet the program's own, and MPI_Finalize closes it. Below
/// MPI_THREAD_SERIALIZED, only the thread that started MPI may use the ranks.
[[nodiscard]] inline Ranks mpi_ranks(MPI_Comm communicator, const MpiOptions& options = {}) {
  return detail::MpiLink::of(communicator, options.timeout);
}

}  // namespace bigtorch
