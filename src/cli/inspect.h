#pragma once

#include <bigtorch/checkpoint/checkpoint.h>
#include <bigtorch/checkpoint/packing.h>
#include <bigtorch/preview.h>

#include <iomanip>
#include <nlohmann/json.hpp>

#include "cli/terminal.h"

namespace cli {

/// Bytes that are not UTF-8, which a pickle's names may hold, become U+FFFD.
inline void print_json(const nlohmann::json& json) {
  std::cout << json.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace)
            << '\n';
}

/// The dtype and size of a tensor or, if it is quantised, its packed format and size.
inline bigtorch::Packing stored_as(const bigtorch::LazyTensor& tensor) {
  return bigtorch::packing_of(tensor).value_or(
      bigtorch::Packing{bigtorch::dtype_name(tensor.scalar_type()), tensor.nbytes()});
}

inline std::map<std::string, std::int64_t> bytes_by_dtype(const bigtorch::Checkpoint& checkpoint) {
  std::map<std::string, std::int64_t> bytes;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const auto [format, size] = stored_as(tensor);
    bytes[format] += size;
  }
  return bytes;
}

/// Says which nested entry was taken, and what else the checkpoint holds.
inline void print_left_out(const bigtorch::Checkpoint& checkpoint) {
  if (!checkpoint.key().empty())
    std::cout << "from the entry '" << bigtorch::printable(checkpoint.key()) << "'\n";
  for (const auto& name : checkpoint.left_out())
    std::cout << "left out: " << bigtorch::printable(name) << '\n';
}

/// The bytes under each dotted name of a checkpoint.
class SizeTree {
 public:
  explicit SizeTree(const bigtorch::Checkpoint& checkpoint)
      : tensors_(checkpoint.tensors()),
        tree_(bigtorch::tree_of_names(checkpoint.tensors())),
        sizes_(tree_.size()) {
    // A node comes after its parent.
    for (int i = tree_.size() - 1; i > 0; --i) {
      if (!tree_[i].is_module()) sizes_[i] = tree_[i].bytes();
      sizes_[tree_[i].parent] += sizes_[i];
    }
  }

  [[nodiscard]] std::int64_t total() const { return sizes_[0]; }

  /// A run of like siblings, such as a model's layers, shows its first only.
  void print(int parent = 0, int indent = 0) const {
    const auto members = tree_.members(parent);
    for (std::size_t i = 0; i < members.size();) {
      const auto& node = tree_[members[i]];
      std::cout << std::setw(10) << terminal::human_bytes(sizes_[members[i]])
                << std::string(indent + 2, ' ') << own_name(members[i]);
      if (!node.is_module()) std::cout << "  " << format_of(node) << at::IntArrayRef(node.sizes);
      std::cout << '\n';
      print(members[i], indent + 2);
      const std::size_t first = i++;
      while (i < members.size() && alike(members[first], members[i])) ++i;
      if (i == first + 1) continue;
      std::cout << std::string(indent + 12, ' ') << "... and " << i - first - 1
                << " more like it, to " << own_name(members[i - 1]) << '\n';
    }
  }

 private:
  [[nodiscard]] std::string own_name(int node) const {
    const std::string& name = tree_[node].name;
    return bigtorch::printable(name.substr(name.rfind('.') + 1));
  }

  [[nodiscard]] std::string format_of(const bigtorch::ModuleTree::Node& node) const {
    // The tree drops a dot at the start of a name.
    const bigtorch::LazyTensor* tensor = tensors_.find(node.name);
    return tensor != nullptr ? stored_as(*tensor).format : bigtorch::dtype_name(node.dtype);
  }

  [[nodiscard]] bool alike(int a, int b) const {
    const auto numbered = [&](int node) {
      return own_name(node).find_first_not_of("0123456789") == std::string::npos;
    };
    return numbered(a) && numbered(b) && sizes_[a] == sizes_[b] &&
           tree_[a].end - a == tree_[b].end - b;
  }

  const bigtorch::LazyTensors& tensors_;
  bigtorch::ModuleTree tree_;
  std::vector<std::int64_t> sizes_;
};

inline void inspect_as_json(const bigtorch::Checkpoint& checkpoint) {
  nlohmann::json result{{"path", checkpoint.path()},         {"dtypes", bytes_by_dtype(checkpoint)},
                        {"key", checkpoint.key()},           {"left_out", checkpoint.left_out()},
                        {"metadata", checkpoint.metadata()}, {"tensors", nlohmann::json::object()}};
  std::int64_t total = 0;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const auto [format, bytes] = stored_as(tensor);
    result["tensors"][name] = {
        {"dtype", format}, {"shape", tensor.sizes().vec()}, {"bytes", bytes}};
    total += bytes;
  }
  result["total_bytes"] = total;
  for (const auto& item : checkpoint.gguf().values())
    std::visit([&](const auto& value) { result["metadata"][item.first] = value; }, item.second);
  for (const auto& shard : checkpoint.shards())
    result["shards"].push_back(
        {{"path", shard.path}, {"format", shard.format}, {"bytes", shard.bytes}});
  print_json(result);
}

inline void inspect(const bigtorch::Checkpoint& checkpoint) {
  const SizeTree tree(checkpoint);
  std::cout << bigtorch::printable(checkpoint.path().string()) << ": "
            << checkpoint.tensors().size() << " tensors, " << terminal::human_bytes(tree.total())
            << '\n';
  print_left_out(checkpoint);
  std::cout << '\n';
  tree.print();
  std::cout << "\ndtypes\n";
  for (const auto& [dtype, bytes] : bytes_by_dtype(checkpoint))
    std::cout << std::setw(10) << terminal::human_bytes(bytes) << "  " << dtype << '\n';
  std::cout << "\nshards\n";
  for (const auto& shard : checkpoint.shards()) {
    std::cout << std::setw(10) << terminal::human_bytes(shard.bytes) << "  "
              << bigtorch::printable(shard.path.filename().string()) << " (" << shard.format
              << ")\n";
  }
}

}  // namespace cli
