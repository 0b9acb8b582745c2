#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <concepts>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "bigtorch/detail/core/api.h"
#include "bigtorch/detail/core/geometry.h"
#include "bigtorch/detail/core/names.h"
#include "bigtorch/error.h"

namespace torch::nn {
class Module;
}
namespace torch::jit {
struct Module;
}

namespace bigtorch {

/// What the functions here take as a model: a torch::nn::Module, a holder of or pointer to one, or
/// a torch::jit::Module. It does not own the model.
class ModuleRef {
 public:
  // LibTorch's modules share their tensors through const, so const promises nothing here either.
  ModuleRef(const torch::nn::Module& module) : eager_(const_cast<torch::nn::Module*>(&module)) {}
  ModuleRef(const torch::jit::Module& module) : script_(&module) {}
  template <class Pointer>
  ModuleRef(const Pointer& pointer) requires requires {
    { *pointer } -> std::convertible_to<const torch::nn::Module&>;
  } : ModuleRef(static_cast<const torch::nn::Module&>(*pointer)) {
  }

  /// Exactly one of these is not null.
  [[nodiscard]] torch::nn::Module* eager() const { return eager_; }
  [[nodiscard]] const torch::jit::Module* script() const { return script_; }

 private:
  torch::nn::Module* eager_ = nullptr;
  const torch::jit::Module* script_ = nullptr;
};

/// A model's modules and tensors as plain data, in preorder: a module, its parameters, its
/// children, its buffers. Node 0 is the root.
class ModuleTree {
 public:
  enum class Kind : std::uint8_t { kModule, kParameter, kBuffer };

  struct Node {
    std::string name{};
    Kind kind = Kind::kModule;
    int parent = -1;
    /// One past the last node under this one.
    int end = 0;
    /// A module's class, without namespace, template arguments or "Impl".
    std::string class_name{};
    torch::nn::Module* module = nullptr;
    /// Undefined in a tree that was built from a checkpoint's names.
    at::Tensor tensor{};
    detail::Shape sizes{};
    at::ScalarType dtype = at::kFloat;
    /// Tied tensors form a list: `owner` is its first node, and `next_tied` the one after this, or
    /// -1.
    int owner = -1;
    int next_tied = -1;
    /// The size that a load gives it, if that is known.
    std::optional<std::int64_t> assumed_bytes{};
    /// Whether any other tensor was using its storage when the tree was built.
    bool shares_storage = false;

    [[nodiscard]] bool is_module() const { return kind == Kind::kModule; }
    [[nodiscard]] bool is_parameter() const { return kind == Kind::kParameter; }
    [[nodiscard]] bool is_buffer() const { return kind == Kind::kBuffer; }
    [[nodiscard]] std::int64_t bytes() const {
      return assumed_bytes ? *assumed_bytes : detail::byte_size(sizes, dtype);
    }
  };

  static constexpr int kMaxDepth = 256;

  ModuleTree() = default;

  /// An assignment to a member of one of LibTorch's own modules, such as `b->weight = a->weight`,
  /// is entered in that module's registry first.
  BIGTORCH_API explicit ModuleTree(ModuleRef model);

  /// Returns a tree that has the named tensor, and its ties if asked, and may lack all else. It
  /// spares a function that is called for each of a model's tensors from reading the whole model.
  [[nodiscard]] BIGTORCH_API static ModuleTree around(ModuleRef model,
                                                      const std::string& tensor_name,
                                                      bool with_ties = true);

  static void check_depth(int depth) {
    if (depth > kMaxDepth) detail::fail("the model nests more than ", kMaxDepth, " levels deep");
  }

  /// Appends a node, in preorder, under its own name. Returns its index.
  int add(Node&& node) {
    const int index = size();
    if (node.parent >= 0) node.name = detail::child_name(nodes_[node.parent].name, node.name);
    node.end = index + 1;
    if (node.is_module()) node.class_name = std::string(bare_class_name(node.class_name));
    if (node.tensor.defined()) {
      node.sizes.assign(node.tensor.sizes().begin(), node.tensor.sizes().end());
      node.dtype = node.tensor.scalar_type();
    }
    if (!node.is_module()) node.owner = index;
    int depth = 0;
    for (int up = node.parent; up >= 0; up = nodes_[up].parent, ++depth) nodes_[up].end = index + 1;
    check_depth(depth);
    nodes_.push_back(std::move(node));
    return index;
  }

  [[nodiscard]] int size() const { return static_cast<int>(nodes_.size()); }
  [[nodiscard]] const Node& operator[](int index) const { return nodes_[index]; }
  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }

  /// Whether the model is a frozen TorchScript module, whose code has weights that are in no node.
  [[nodiscard]] bool is_frozen_script() const { return is_frozen_script_; }

  /// Null unless the model is a TorchScript module.
  [[nodiscard]] const torch::jit::Module* script() const { return script_; }

  /// The first tensor of each tie group: every distinct tensor once.
  [[nodiscard]] std::vector<int> owners() const {
    std::vector<int> result;
    for (int i = 0; i < size(); ++i) {
      if (nodes_[i].owner == i) result.push_back(i);
    }
    return result;
  }

  /// Every node that shares this tensor, itself included.
  [[nodiscard]] c10::SmallVector<int, 2> group(int index) const {
    c10::SmallVector<int, 2> result;
    for (int i = nodes_[index].owner; i >= 0; i = nodes_[i].next_tied) result.push_back(i);
    return result;
  }

  /// The nodes directly under a module, of every kind.
  [[nodiscard]] c10::SmallVector<int, 8> members(int index) const {
    c10::SmallVector<int, 8> result;
    for (int i = index + 1; i < nodes_[index].end; i = nodes_[i].end) result.push_back(i);
    return result;
  }

  [[nodiscard]] bool contains(int outer, int inner) const {
    return outer <= inner && inner < nodes_[outer].end;
  }

  /// Plans for the tensor, and its ties, as if it had this size.
  void assume_bytes(int index, std::int64_t bytes) {
    for (const int i : group(index)) nodes_[i].assumed_bytes = bytes;
  }

  /// Throws, with the nearest name, if there is no such node.
  [[nodiscard]] int find(const std::string& name) const {
    for (int i = 0; i < size(); ++i) {
      if (nodes_[i].name == name) return i;
    }
    detail::fail("the model has nothing named '", name, "'; the nearest name is '",
                 nearest_name(name), "'");
  }

  [[nodiscard]] int find_tensor(const std::string& name) const {
    const int index = find(name);
    if (nodes_[index].is_module()) detail::fail("'", name, "' is a module, not a tensor");
    return index;
  }

  [[nodiscard]] std::string nearest_name(const std::string& name) const {
    std::pair<std::size_t, int> best{SIZE_MAX, 0};
    for (int i = 1; i < size(); ++i) {
      best = std::min(best, {detail::edit_distance(name.substr(0, 256), nodes_[i].name), i});
    }
    return nodes_[best.second].name;
  }

  [[nodiscard]] bool has_class(int index, const std::vector<std::string>& classes) const {
    return nodes_[index].is_module() &&
           std::any_of(classes.begin(), classes.end(), [&](const std::string& name) {
             return bare_class_name(name) == nodes_[index].class_name;
           });
  }

 private:
  static std::string_view bare_class_name(std::string_view name) {
    name = name.substr(0, name.find('<'));
    name = name.substr(name.find_last_of(":.") + 1);
    if (name.size() > 4 && name.ends_with("Impl")) name.remove_suffix(4);
    return name;
  }

  /// A tie is the same storage seen the same way. Views of one flat buffer are not ties.
  void link_ties() {
    std::vector<std::tuple<c10::StorageImpl*, std::int64_t, int>> places;
    for (int i = 0; i < size(); ++i) {
      const at::Tensor& tensor = nodes_[i].tensor;
      if (!tensor.defined()) continue;
      if (!tensor.has_storage())
        detail::fail("'", nodes_[i].name, "' is not a dense tensor, which is not supported");
      places.emplace_back(tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(), i);
    }
    std::sort(places.begin(), places.end());
    for (auto place = places.begin(); place != places.end(); ++place) {
      const auto [storage, offset, index] = *place;
      nodes_[index].shares_storage = c10::raw::intrusive_ptr::use_count(storage) > 1;
      const auto shared_end = std::tuple(storage, offset, size());
      for (auto later = place + 1; later != places.end() && *later < shared_end; ++later) {
        Node& other = nodes_[std::get<int>(*later)];
        if (!detail::same_view(nodes_[index].tensor, other.tensor)) continue;
        other.owner = nodes_[index].owner;
        nodes_[index].next_tied = std::get<int>(*later);
        break;
      }
    }
  }

  std::vector<Node> nodes_;
  bool is_frozen_script_ = false;
  const torch::jit::Module* script_ = nullptr;
};

}  // namespace bigtorch
