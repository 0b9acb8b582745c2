#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bigtorch/detail/core/cast.h"
#include "bigtorch/detail/core/followers.h"
#include "bigtorch/detail/core/replace.h"
#include "bigtorch/detail/weight/hollow.h"
#include "bigtorch/module/tree.h"
#include "bigtorch/ordered_map.h"
#include "bigtorch/placement.h"

namespace bigtorch {

/// Tensors by name.
using StateDict = OrderedMap<std::string, at::Tensor>;

/// Options for named_module_tensors.
struct NamedTensorsOptions {
  /// Whether buffers are listed too.
  bool include_buffers = true;
  /// Whether the tensors of submodules are listed too.
  bool recurse = false;
};

/// Lists a module's parameters, and then its buffers. A tied tensor comes once, under its first
/// name.
[[nodiscard]] inline StateDict named_module_tensors(ModuleRef module,
                                                    const NamedTensorsOptions& options = {}) {
  const ModuleTree tree(module);
  StateDict result;
  const auto collect = [&](ModuleTree::Kind kind) {
    for (int parent = 0; parent < (options.recurse ? tree.size() : 1); ++parent) {
      for (const int i : tree.members(parent)) {
        if (tree[i].kind == kind && tree[i].owner == i) result.set(tree[i].name, tree[i].tensor);
      }
    }
  };
  collect(ModuleTree::Kind::kParameter);
  if (options.include_buffers) collect(ModuleTree::Kind::kBuffer);
  return result;
}

/// Every parameter and buffer, under each of its names. The tensors share the model's memory, and
/// keep their values when a later load replaces the model's. Offloaded weights stay offloaded.
[[nodiscard]] inline StateDict state_dict(ModuleRef model) {
  const ModuleTree tree(model);
  StateDict result;
  for (const auto& node : tree.nodes()) {
    if (!node.is_module()) result.set(node.name, detail::snapshot_of(node.tensor));
  }
  return result;
}

/// Whether the library holds the tensor's values, and lends them to each op that uses it. Such a
/// tensor has no data pointer, even while its values are in memory.
[[nodiscard]] inline bool is_offloaded(const at::Tensor& tensor) {
  return detail::backing_as<detail::Hollow>(tensor) != nullptr && !tensor.is_meta();
}

/// Options for set_module_tensor_to_device.
struct SetTensorOptions {
  /// The new data, which is copied. Needed to leave the meta device.
  at::Tensor value{};
  /// The new dtype, if the data is floating-point. Default: the dtype that the module's tensor has.
  std::optional<at::ScalarType> dtype{};
};

/// Moves one parameter or buffer, in place, so that members, ties and views follow.
inline void set_module_tensor_to_device(ModuleRef module, const std::string& tensor_name,
                                        Placement device, const SetTensorOptions& options = {}) {
  const ModuleTree tree = ModuleTree::around(module, tensor_name);
  const int index = tree.find_tensor(tensor_name);
  const at::Tensor& old = tree[index].tensor;
  const bool has_value = options.value.defined();
  const at::Tensor& value = has_value ? options.value : old;
  if (value.sizes() != old.sizes()) {
    detail::fail("'", tensor_name, "' has shape ", old.sizes(), ", but the value has shape ",
                 value.sizes());
  }
  const at::ScalarType dtype =
      options.dtype && value.is_floating_point() ? *options.dtype : old.scalar_type();
  if (device.is_meta()) {
    return detail::replace_groups(
        tree,
        {{index, detail::empty_tensor(old.sizes(), dtype, tensor_name), /*has_new_values=*/false}});
  }
  if (value.is_meta()) {
    detail::fail("'", tensor_name, "' is on the meta device: give a value to put it on ", device);
  }
  detail::check_cast(value.detach(), dtype, tensor_name);
  const bool copy = has_value || is_offloaded(value);
  const at::Tensor moved = value.detach().to(device.device(), dtype, /*non_blocking=*/false, copy);
  detail::replace_groups(tree, {{index, moved, has_value}});
}

/// Python's `model.half()`: casts the floating-point tensors only, and keeps ties.
inline void cast_floating(ModuleRef model, at::ScalarType dtype) {
  if (!c10::isFloatingType(dtype)) detail::fail(dtype_name(dtype), " is not a floating dtype");
  const ModuleTree tree(model);
  std::vector<int> floating = tree.owners();
  std::erase_if(floating, [&](int i) { return !tree[i].tensor.is_floating_point(); });
  for (const int i : floating) {
    if (!is_offloaded(tree[i].tensor)) detail::check_cast(tree[i].tensor, dtype, tree[i].name);
  }
  // One at a time, so that the model is never in memory twice.
  for (const int i : floating)
    detail::replace_groups(
        tree, {{i, detail::cast_weight(tree[i].tensor, dtype), /*has_new_values=*/false}});
}

}  // namespace bigtorch
