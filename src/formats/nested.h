#pragma once

// A nested checkpoint often has the weights in one entry of a dict, beside the state of the
// training.

#include <optional>
#include <string>
#include <vector>

#include "formats/formats.h"

namespace bigtorch::detail {

/// Counts the tensor that was added last towards the entry of this name, unless that is "". The
/// tensors of one entry must be added one after another.
void count_last_tensor_in(FileContents& contents, const std::string& entry, bool is_plain);

/// Whether training scripts commonly keep the weights under this very name.
[[nodiscard]] bool is_usual_weights_entry(std::string_view name);

/// The entry to take when neither a key nor a model says which: "" for the whole file, or nothing
/// if several entries have a usual name for weights.
[[nodiscard]] std::optional<std::string> default_entry(const FileContents& contents);

/// The tensors under `key`, without it in their names. The rest is listed in `left_out`. Without a
/// key it takes the default entry. Throws CheckpointError if there is no such entry.
[[nodiscard]] FileContents select_entry(const FileContents& contents,
                                        const std::optional<std::string>& key,
                                        const std::string& origin);

}  // namespace bigtorch::detail
