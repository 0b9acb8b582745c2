#pragma once

/// @mainpage Reference
/// Every public name is in the namespace @ref bigtorch. Most programs need only
/// bigtorch::init_empty_weights or bigtorch::ExportedModule to make a model, and
/// bigtorch::load_checkpoint_and_dispatch with bigtorch::LoadOptions to load it.

/// @namespace bigtorch
/// Big-model inference for LibTorch. bigtorch/bigtorch.h includes the whole public interface,
/// except bigtorch/ranks/mpi.h and bigtorch/ranks/c10d.h, which need headers of their own.

#include "bigtorch/adapter.h"
#include "bigtorch/checkpoint/byte_source.h"
#include "bigtorch/checkpoint/checkpoint.h"
#include "bigtorch/checkpoint/packing.h"
#include "bigtorch/checkpoint/rules.h"
#include "bigtorch/checkpoint/save.h"
#include "bigtorch/dispatch.h"
#include "bigtorch/dtype.h"
#include "bigtorch/error.h"
#include "bigtorch/exported.h"
#include "bigtorch/flat/container.h"
#include "bigtorch/flat/flatten.h"
#include "bigtorch/init/empty_weights.h"
#include "bigtorch/init/materialize.h"
#include "bigtorch/load.h"
#include "bigtorch/module/sizes.h"
#include "bigtorch/module/tensors.h"
#include "bigtorch/module/ties.h"
#include "bigtorch/offload/pool.h"
#include "bigtorch/plan/budget.h"
#include "bigtorch/plan/device_map.h"
#include "bigtorch/plan/infer.h"
#include "bigtorch/preview.h"
#include "bigtorch/util/environment.h"
#include "bigtorch/util/forward.h"
#include "bigtorch/util/memory.h"
#include "bigtorch/util/nested.h"
#include "bigtorch/util/text_file.h"
