#pragma once

#include <functional>
#include <optional>
#include <string>

#include "formats/formats.h"
#include "formats/pytorch/pickle.h"
#include "formats/pytorch/zip.h"

namespace bigtorch::detail {

/// Where the storage of this key lies.
using FindStorage = std::function<ZipArchive::Record(std::string_view key)>;

/// The tensor of this number, for the tar format.
using FindTensor = std::function<LazyTensor(std::string_view number)>;

/// Where a tensor lies in its storage, in elements.
struct StorageView {
  Shape sizes;
  Shape strides;
  std::int64_t offset;
  bool big_endian = false;
};

/// Throws CheckpointError, which begins with `subject`, unless the view lies within the storage.
[[nodiscard]] LazyTensor view_of_storage(const ZipArchive::Record& storage, at::ScalarType dtype,
                                         const StorageView& view, const std::string& subject);

/// The element type of a storage's persistent id. An untyped storage counts bytes.
[[nodiscard]] std::optional<at::ScalarType> storage_dtype(const Pickle& pickle, Pickle::Value id);

/// Every tensor in a pickle that torch wrote, under dotted names. The caller fills in the format.
[[nodiscard]] FileContents pickled_tensors(const Pickle& pickle, const std::string& origin,
                                           const FindStorage& find_storage, bool big_endian,
                                           const FindTensor& find_tensor = {});

}  // namespace bigtorch::detail
