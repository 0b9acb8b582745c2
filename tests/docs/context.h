#pragma once

// What the snippets in docs/ take for granted.

#include <malloc.h>

#include <bigtorch/bigtorch.h>
#include <bigtorch/ranks/c10d.h>
#include <torch/script.h>
#include <torch/torch.h>
#ifdef BIGTORCH_MPIEXEC
#include <bigtorch/ranks/mpi.h>
#endif

#include "support/models.h"

using Net = bigtorch::ModelForTest;

#define SNIPPET                                                     \
  [[maybe_unused]] static void C10_CONCATENATE(snippet_, __LINE__)( \
      [[maybe_unused]] Net & model, [[maybe_unused]] const torch::Tensor& input)
