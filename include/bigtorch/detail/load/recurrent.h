#pragma once

#include "bigtorch/module/tree.h"

namespace bigtorch::detail {

/// Gathers the weights of each LSTM, GRU or RNN that is resident on a GPU into the one buffer that
/// cuDNN wants. It would otherwise warn, and copy them into such a buffer at every call.
void flatten_recurrent_layers(const ModuleTree& tree);

}  // namespace bigtorch::detail
