#include "formats/folders/index.h"

#include "bigtorch/detail/core/strings.h"
#include "bigtorch/util/text_file.h"
#include "formats/folders/folder.h"
#include "formats/folders/locate.h"
#include "formats/json/tensor_fields.h"
#include "formats/writers.h"

namespace bigtorch::detail {
namespace {

/// Whether a key of the flat JSON is one in which servers explain why a download failed.
bool is_server_error(const std::string& key, const JsonValue& value,
                     const std::filesystem::path& index) {
  const std::string word = upper_case(key);
  return (word == "ERROR" || word == "ERRORS" || word == "MESSAGE" || word == "DETAIL") &&
         (value.text.empty() || !is_there(index.parent_path() / value.text));
}

IndexEntry offload_entry(const TensorFields& fields, const std::filesystem::path& index) {
  const std::string origin = index.string();
  if (const auto file = fields.texts.find("safetensors_file"); file != fields.texts.end()) {
    // accelerate writes absolute paths here.
    const auto folder =
        std::filesystem::absolute(index).parent_path().lexically_normal().string() + "/";
    const std::string name =
        file->second.substr(file->second.starts_with(folder) ? folder.size() : 0);
    return {fields.name, confined(name, origin),
            required(fields.texts, "weight_name", fields, origin)};
  }
  IndexEntry entry{fields.name, confined(fields.name + ".dat", origin), "",
                   required_dtype(fields, &DtypeNames::python, origin),
                   required(fields.lists, "shape", fields, origin)};
  check_shape(entry.sizes, entry.name, origin);
  return entry;
}

}  // namespace

std::vector<IndexEntry> read_index(const std::filesystem::path& path) {
  const std::string origin = path.string();
  const std::string json = read_text_file(path);
  // Beside a weight map anything may stand, so a first pass finds out whether there is one.
  bool has_map = false;
  if (json.find("\"weight_map\"") != std::string::npos) {
    walk_json(json, origin, [&](const JsonPath& keys, const JsonValue& value) {
      has_map = has_map || (keys.size() == 1 && keys[0] == "weight_map" &&
                            value.kind == JsonValue::Kind::kObject);
    });
  }
  if (!has_map && has_weights_extension(path)) fail_for_text(origin, json);
  std::vector<IndexEntry> entries;
  walk_tensors(
      json, origin, 1, [&](const JsonPath& keys) { return !has_map && keys[0] != "metadata"; },
      [&](const TensorFields& fields) { entries.push_back(offload_entry(fields, path)); },
      [&](const JsonPath& keys, const JsonValue& value) {
        if (has_map ? keys[0] != "weight_map" || keys.size() == 1 : keys[0] == "metadata") return;
        if (!has_map && is_server_error(keys[0], value, path)) fail_for_text(origin, json);
        if (value.kind != JsonValue::Kind::kString || keys.back().empty()) {
          fail<CheckpointError>(origin, " is not a checkpoint index: '", keys.back(),
                                "' names no file");
        }
        check_tensor_count(entries.size() + 1, origin);
        entries.push_back({.name = keys.back(),
                           .file = confined(std::string(value.text), origin),
                           .key = keys.back(),
                           .is_shard = true});
      });
  if (entries.empty()) fail<CheckpointError>(origin, " lists no tensors");
  return entries;
}

std::vector<std::string> indexed_shards(const std::filesystem::path& index) {
  std::vector<std::string> files;
  try {
    for (auto& entry : read_index(index)) files.push_back(std::move(entry.file));
  } catch (const CheckpointError&) {
    return {};
  }
  std::sort(files.begin(), files.end());
  files.erase(std::unique(files.begin(), files.end()), files.end());
  return files;
}

std::string shard_index(const std::map<std::string, std::string>& weight_map,
                        std::int64_t total_size) {
  return dump_json({{"metadata", {{"total_size", total_size}}}, {"weight_map", weight_map}}, 2) +
         "\n";
}

std::string offload_index(const std::vector<Outgoing>& tensors) {
  auto index = nlohmann::json::object();
  for (const auto& tensor : tensors) {
    index[tensor.name] = {{"dtype", dtype_name(tensor.dtype())}, {"shape", tensor.sizes().vec()}};
  }
  return dump_json(index, 2) + "\n";
}

}  // namespace bigtorch::detail
