#include "formats/composite/quantisation_config.h"

#include <algorithm>
#include <limits>

#include "bigtorch/detail/core/strings.h"
#include "bigtorch/util/text_file.h"
#include "formats/json/json.h"

namespace bigtorch::detail {
namespace {

/// Returns `read(tree)`. Any defect becomes a CheckpointError that names `origin`.
template <class Read>
auto read_json_tree(const std::string& json, const std::string& origin, const Read& read) {
  return with_origin_in_errors("the description of the quantisation in " + origin,
                               [&] { return read(parse_python_json(json, origin)); });
}

/// The first of these members that is there and is not null, or else null.
const nlohmann::json* first_member(const nlohmann::json& object,
                                   std::initializer_list<const char*> keys) {
  static const nlohmann::json absent;
  for (const char* key : keys) {
    const auto found = object.find(key);
    if (found != object.end() && !found->is_null()) return &*found;
  }
  return &absent;
}

std::string lower_case_member(const nlohmann::json& object,
                              std::initializer_list<const char*> keys) {
  const nlohmann::json* member = first_member(object, keys);
  return member->is_string() ? lower_case(member->get<std::string>()) : "";
}

std::int64_t json_size(const nlohmann::json& number) {
  if (!number.is_number_integer() || number < 1 || number > std::numeric_limits<int>::max())
    fail(number.dump(-1, ' ', true).substr(0, 40), " is not a valid size");
  return number.get<std::int64_t>();
}

std::array<std::int64_t, 2> json_block(const nlohmann::json& pair) {
  if (!pair.is_string()) return {json_size(pair.at(0)), json_size(pair.at(1))};
  // Older versions of compressed-tensors write "128x128".
  std::string list = "[" + pair.get<std::string>() + "]";
  std::replace(list.begin(), list.end(), 'x', ',');
  return json_block(nlohmann::json::parse(list));
}

std::array<std::int64_t, 2> json_group(const nlohmann::json& size) {
  return {1, size == -1 ? 0 : json_size(size)};
}

/// compressed-tensors may quantise each group of layers in another way.
void read_config_groups(const nlohmann::json& json, QuantisationConfig& config) {
  config.has_transforms = !first_member(json, {"transform_config"})->empty();
  config.needs_zeros = config.needs_groups = true;
  for (const nlohmann::json& group : *first_member(json, {"config_groups"})) {
    const nlohmann::json* weights = first_member(group, {"weights"});
    if (weights->is_null()) continue;
    const std::string strategy = lower_case_member(*weights, {"strategy"});
    if (strategy == "tensor") config.blocks.push_back({0, 0});
    if (strategy == "channel") config.blocks.push_back({1, 0});
    if (strategy == "group") config.blocks.push_back(json_group(weights->at("group_size")));
    if (strategy == "block") config.blocks.push_back(json_block(weights->at("block_structure")));
    if (lower_case_member(*weights, {"type"}) == "int")
      config.bits.push_back(json_size(weights->at("num_bits")));
    const nlohmann::json* order = first_member(*weights, {"actorder"});
    config.needs_zeros = config.needs_zeros && *first_member(*weights, {"symmetric"}) == false;
    config.needs_groups = config.needs_groups && (*order == "group" || *order == true);
  }
  if (config.blocks.empty()) config.needs_zeros = config.needs_groups = false;
}

QuantisationConfig config_from_json(const nlohmann::json& model) {
  const nlohmann::json* json = first_member(model, {"quantization_config", "compression_config"});
  if (json->is_null())
    json = first_member(*first_member(model, {"text_config"}), {"quantization_config"});
  QuantisationConfig config{.method = lower_case_member(*json, {"quant_method"})};
  if (config.method == "compressed-tensors") {
    read_config_groups(*json, config);
  } else if (config.method == "gptq" || config.method == "awq") {
    config.variant = config.method == "gptq"
                         ? lower_case_member(*json, {"checkpoint_format", "format"})
                         : lower_case_member(*json, {"version", "format"});
    if (*first_member(*json, {"is_marlin_format"}) == true) config.variant = "marlin";
    if (lower_case_member(*json, {"backend"}) == "llm-awq") config.variant = "llm-awq";
    config.bits = {json_size(json->at("bits"))};
    config.blocks = {json_group(json->at("group_size"))};
    config.needs_groups = *first_member(*json, {"desc_act"}) == true;
  } else if (const auto* block = first_member(*json, {"weight_block_size"}); !block->is_null()) {
    config.blocks = {json_block(*block)};
  }
  return config;
}

}  // namespace

QuantisationConfig read_quantisation_config(const std::filesystem::path& file) {
  std::error_code ignored;
  if (!std::filesystem::exists(file, ignored)) return {};
  return read_json_tree(read_text_file(file), file, config_from_json);
}

BitsandbytesState parse_bitsandbytes_state(const std::string& json, const std::string& origin) {
  return read_json_tree(json, origin, [](const nlohmann::json& tree) {
    BitsandbytesState state{.block_size = json_size(tree.at("blocksize"))};
    for (const nlohmann::json& size : tree.at("shape")) state.sizes.push_back(json_size(size));
    if (tree.contains("nested_blocksize")) {
      state.nested_block_size = json_size(tree.at("nested_blocksize"));
      state.nested_offset = tree.at("nested_offset").get<double>();
    }
    return state;
  });
}

}  // namespace bigtorch::detail
