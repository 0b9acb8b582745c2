#include "formats/folders/partial.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "formats/folders/index.h"

namespace bigtorch::detail {
namespace {

struct ShardNumber {
  std::size_t number = 0;
  std::size_t total = 0;
};

/// Reads "model-00002-of-00005.safetensors". Shard numbers are padded with zeros, which sets them
/// apart from a name such as "fold-2-of-5.pt".
std::optional<ShardNumber> shard_number(const std::string& name) {
  const std::size_t of = name.rfind("-of-");
  if (of == std::string::npos || of == 0) return std::nullopt;
  const std::size_t first = name.find_last_not_of("0123456789", of - 1) + 1;
  ShardNumber shard;
  std::from_chars(&name[first], &name[of], shard.number);
  std::from_chars(&name[of + 4], name.data() + name.size(), shard.total);
  return of - first >= 3 && shard.total > 0 ? std::optional(shard) : std::nullopt;
}

/// Meta's releases, DeepSpeed and Megatron write one file for each rank of a model that is split
/// across GPUs. Each has every name, and a slice of each matrix.
bool is_one_of_several_ranks(const std::filesystem::path& file) {
  const std::string name = file.filename();
  for (const std::string start : {"consolidated.", "mp_rank_"}) {
    if (!name.starts_with(start + "0") || name.size() < start.size() + 2) continue;
    const std::string second = start + "01" + name.substr(start.size() + 2);
    std::error_code ignored;
    return std::filesystem::exists(file.parent_path() / second, ignored);
  }
  return false;
}

}  // namespace

std::string index_that_lists(const std::filesystem::path& file) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(file.parent_path() / ".", ignored)) {
    std::string name = entry.path().filename();
    if (!is_shard_index_name(name)) continue;
    const std::vector<std::string> files = indexed_shards(entry.path());
    if (files.size() > 1 && std::count(files.begin(), files.end(), file.filename()) > 0)
      return name;
  }
  return "";
}

bool is_numbered_shard(const std::string& name) { return shard_number(name).has_value(); }

std::string shards_missing_by_name(const std::vector<Checkpoint::Shard>& shards) {
  std::set<std::size_t> numbers;
  std::size_t total = 0;
  for (const auto& shard : shards) {
    const auto numbered = shard_number(shard.path.filename());
    if (!numbered) return "";
    numbers.insert(numbered->number);
    total = std::max(total, numbered->total);
  }
  return numbers.size() < total ? text(total - numbers.size(), " of its ", total, " shards") : "";
}

std::string shards_missing_beside(const Checkpoint::Shard& file) {
  if (is_one_of_several_ranks(file.path)) return "the other ranks' slices of its weights";
  const std::string index = index_that_lists(file.path);
  return index.empty() ? shards_missing_by_name({file})
                       : "the other shards that " + index + " lists";
}

}  // namespace bigtorch::detail
