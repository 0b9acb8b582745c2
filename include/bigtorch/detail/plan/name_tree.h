#pragma once

#include <cstring>
#include <map>
#include <string>

#include "bigtorch/checkpoint/packing.h"
#include "bigtorch/module/tree.h"

namespace bigtorch::detail {

/// Groups dotted names by their components.
class NameTree {
 public:
  void insert(const std::string& name, const LazyTensor& tensor) {
    if (std::count(name.begin(), name.end(), '.') >= ModuleTree::kMaxDepth) {
      fail("'", name.substr(0, 100), "' nests more than ", ModuleTree::kMaxDepth, " levels deep");
    }
    NameTree* level = this;
    std::size_t start = 0;
    for (auto dot = name.find('.'); dot != std::string::npos; dot = name.find('.', start)) {
      level = &level->children_[name.substr(start, dot - start)];
      start = dot + 1;
    }
    level->tensors_.emplace(name.substr(start), &tensor);
  }

  void add_to(ModuleTree& tree, int parent, const std::string& name) const {
    const int self = tree.add({.name = name, .parent = parent});
    for (const auto& [key, tensor] : tensors_) {
      const std::optional<Packing> packing = packing_of(*tensor);
      tree.add({.name = key,
                .kind = ModuleTree::Kind::kParameter,
                .parent = self,
                .sizes = {tensor->sizes().begin(), tensor->sizes().end()},
                .dtype = tensor->scalar_type(),
                .assumed_bytes = packing ? packing->bytes : tensor->nbytes()});
    }
    for (const auto& [key, child] : children_) child.add_to(tree, self, key);
  }

 private:
  /// "2" before "10".
  struct NaturalOrder {
    bool operator()(const std::string& a, const std::string& b) const {
      const int order = strverscmp(a.c_str(), b.c_str());
      return order != 0 ? order < 0 : a < b;
    }
  };

  std::map<std::string, const LazyTensor*, NaturalOrder> tensors_;
  std::map<std::string, NameTree, NaturalOrder> children_;
};

}  // namespace bigtorch::detail
