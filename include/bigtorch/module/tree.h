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
  /// Refers to a C++ module.
  ModuleRef(const torch::nn::Module& module) : eager_(const_cast<torch::nn::Module*>(&module)) {}
  /// Refers to a TorchScript module.
  ModuleRef(const torch::jit::Module& module) : script_(&module) {}
  /// Refers to the module behind a holder or a pointer.
  template <class Pointer>
  ModuleRef(const Pointer& pointer) requires requires {
    { *pointer } -> std::convertible_to<const torch::nn::Module&>;
  } : ModuleRef(static_cast<const torch::nn::Module&>(*pointer)) {
  }

  /// The C++ module, or null if the model is TorchScript.
  [[nodiscard]] torch::nn::Module* eager() const { return eager_; }
  /// The TorchScript module, or null if the model is a C++ module.
  [[nodiscard]] const torch::jit::Module* script() const { return script_; }

 private:
  torch::nn::Module* eager_ = nullptr;
  const torch::jit::Module* script_ = nullptr;
};

/// A model's modules and tensors as plain data, in preorder: a module, its parameters, its
/// children, its buffers. Node 0 is the root.
class ModuleTree {
 public:
  /// What a node stands for.
  enum class Kind : std::uint8_t { kModule, kParameter, kBuffer };

  /// One module, parameter or buffer.
  struct Node {
    /// The full dotted name. The root's is empty.
    std::string name{};
    /// What the node stands for.
    Kind kind = Kind::kModule;
    /// The index of the module that holds it, or -1 for the root.
    int parent = -1;
    /// One past the last node under this one.
    int end = 0;
    /// A module's class, without namespace, template arguments or "Impl".
    std::string class_name{};
    /// The C++ module that the node stands for, or null.
    torch::nn::Module* module = nullptr;
    /// The parameter or buffer. It is undefined in a tree that was built from a checkpoint's names.
    at::Tensor tensor{};
    /// A tensor's shape.
    detail::Shape sizes{};
    /// A tensor's dtype.
    at::ScalarType dtype = at::kFloat;
    /// Whether any other tensor was using its storage when the tree was built.
    bool shares_storage = false;
    /// The first node of those that are tied to this tensor, which may be this node. -1 for a
    /// module.
    int owner = -1;
    /// The next node that is tied to this tensor, or -1.
    int next_tied = -1;
    /// The size that a load gives it, if that is known.
    std::optional<std::int64_t> assumed_bytes{};

    /// Whether the node is a module.
    [[nodiscard]] bool is_module() const { return kind == Kind::kModule; }
    /// Whether the node is a parameter.
    [[nodiscard]] bool is_parameter() const { return kind == Kind::kParameter; }
    /// Whether the node is a buffer.
    [[nodiscard]] bool is_buffer() const { return kind == Kind::kBuffer; }
    /// A tensor's size: `assumed_bytes` if that is set, or else what its shape and dtype take.
    [[nodiscard]] std::int64_t bytes() const {
      return assumed_bytes ? *assumed_bytes : detail::byte_size(sizes, dtype);
    }
  };

  /// The deepest nesting of modules that a tree accepts.
  static constexpr int kMaxDepth = 256;

  ModuleTree() = default;

  /// Lists the model. An assignment to a member of one of LibTorch's own modules, such as
  /// `b->weight = a->weight`, is entered in that module's registry first.
  BIGTORCH_API explicit ModuleTree(ModuleRef model);

  /// Returns a tree that has the named tensor, and its ties if asked, and may lack all else. It
  /// spares a function that is called for each of a model's tensors from reading the whole model.
  [[nodiscard]] BIGTORCH_API static ModuleTree around(ModuleRef model,
                                                      const std::string& tensor_name,
                                                      bool with_ties = true);

  /// Throws Error if `depth` is more than kMaxDepth.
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

  /// The number of nodes.
  [[nodiscard]] int size() const { return static_cast<int>(nodes_.size()); }
  /// The node with that index.
  [[nodiscard]] const Node& operator[](int index) const { return nodes_[index]; }
  /// All nodes, in order.
  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }

  /// Whether the model is a frozen TorchScript module, whose code has weights that are in no node.
  [[nodiscard]] bool is_frozen_script() const { return is_frozen_script_; }

  /// The TorchScript module, or null if the model is a C++ module.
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

  /// Whether the node `inner` is `outer` or lies under it.
  [[nodiscard]] bool contains(int outer, int inner) const {
    return outer <= inner && inner < nodes_[outer].end;
  }

  /// Plans for the tensor, and its ties, as if it had this size.
  void assume_bytes(int index, std::int64_t bytes) {
    for (const int i : group(index)) nodes_[i].assumed_bytes = bytes;
  }

  /// Returns the index of the node with that full name. Throws Error, with the nearest name, if
  /// there is none.
  [[nodiscard]] int find(const std::string& name) const {
    for (int i = 0; i < size(); ++i) {
      if (nodes_[i].name == name) return i;
    }
    detail::fail("the model has nothing named '", name, "'; the nearest name is '",
                 nearest_name(name), "'");
  }

  /// Does what find() does, and also throws if the name is a module's.
  [[nodiscard]] int find_tensor(const std::string& name) const {
    const int index = find(name);
    if (nodes_[index].is_module()) detail::fail("'", name, "' is a module, not a tensor");
    return index;
  }

  /// Returns the node's name that is the fewest edits away from `name`.
  [[nodiscard]] std::string nearest_name(const std::string& name) const {
    std::pair<std::size_t, int> best{SIZE_MAX, 0};
    for (int i = 1; i < size(); ++i) {
      best = std::min(best, {detail::edit_distance(name.substr(0, 256), nodes_[i].name), i});
    }
    return nodes_[best.second].name;
  }

  /// Whether the node is a module of one of these classes. Namespaces, template arguments and
  /// "Impl" are ignored.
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
      nodes_[i].shares_storage = !tensor.storage().unique();
      places.emplace_back(tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(), i);
    }
    std::sort(places.begin(), places.end());
    for (auto place = places.begin(); place != places.end(); ++place) {
      const auto [storage, offset, index] = *place;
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
