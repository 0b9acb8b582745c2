#pragma once

// NumPy arrays in a pickle. Their data lies in the pickle itself, so it is kept in memory.

#include <map>
#include <string>

#include "formats/formats.h"
#include "formats/pytorch/pickle.h"

namespace bigtorch::detail {

/// Whether this is an array of numbers. Arrays of strings or objects are not tensors.
[[nodiscard]] bool is_numpy_array(const Pickle& pickle, Pickle::Value value);

class NumpyReader {
 public:
  NumpyReader(const Pickle& pickle, const std::string& origin) : pickle_(pickle), origin_(origin) {}

  /// Throws CheckpointError if the array is malformed, or has a dtype that LibTorch lacks.
  [[nodiscard]] LazyTensor read(const std::string& name, Pickle::Value array);

 private:
  [[nodiscard]] FilePtr data_of(Pickle::Value bytes);

  const Pickle& pickle_;
  const std::string& origin_;
  /// By the string's index in the pickle, so that data which many arrays share is copied once.
  std::map<std::int64_t, FilePtr> data_;
};

}  // namespace bigtorch::detail
