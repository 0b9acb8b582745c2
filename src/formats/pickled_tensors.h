#pragma once

#include <functional>
#include <optional>
#include <string>

#include "formats/formats.h"
#include "formats/pickle.h"
#include "formats/zip.h"

namespace bigtorch::detail {

/// Where the storage of this key lies.
using FindStorage = std::function<ZipArchive::Record(std::string_view key)>;

/// The element type of a storage's persistent id. An untyped storage counts bytes.
[[nodiscard]] std::optional<at::ScalarType> storage_dtype(const Pickle& pickle, Pickle::Value id);

/// The weights in a pickle that torch wrote, under dotted names. See CheckpointOptions for `key`.
[[nodiscard]] LazyTensors pickled_tensors(const Pickle& pickle, const std::string& origin,
                                          const std::optional<std::string>& key,
                                          const FindStorage& find_storage, bool big_endian);

}  // namespace bigtorch::detail
