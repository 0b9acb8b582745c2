#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/pytorch/pickle.h"

namespace bigtorch::detail {

/// A tensor or NumPy array in a pickle, not yet validated.
struct PickledTensor {
  /// The keys, positions and attribute names that lead to it, joined by dots.
  std::string name;
  Pickle::Value value;
  /// The length of the name of the top-level entry that it lies in, or 0 if it lies in none.
  std::size_t entry_length;
  /// Whether it is a torch tensor that lies in dicts, lists and modules alone.
  bool is_plain;
};

struct PickleListing {
  /// In the pickle's order, so that the tensors of one entry are neighbours.
  std::vector<PickledTensor> tensors;
  /// The top-level entries that are the state of an optimizer.
  std::vector<std::string> optimizers;
  /// Data that no state dict would have: bare storages, and tensors that a module holds without
  /// having registered them.
  std::vector<std::string> left_out;
};

/// Whether this is a class that early releases of torch pickled as an object around a tensor.
[[nodiscard]] inline bool is_old_variable(std::string_view torch_class) {
  return torch_class == "Parameter" || torch_class == "Variable";
}

/// Whether this is the number by which the tar format refers to a tensor outside the pickle.
[[nodiscard]] inline bool is_tensor_number(const Pickle& pickle, Pickle::Value value) {
  return value.kind == Pickle::Kind::kPersistent && pickle.items(value).size() == 1;
}

/// Finds the tensors in dicts, lists, modules and objects of any other class.
[[nodiscard]] PickleListing list_pickled_tensors(const Pickle& pickle, const std::string& origin);

}  // namespace bigtorch::detail
