#include "exported/leaf_names.h"

#include "bigtorch/detail/core/names.h"
#include "formats/json/json.h"

namespace bigtorch::detail {
namespace {

using nlohmann::json;

/// The keys of a dict, a dataclass or a named tuple, as torch.utils._pytree saves them. Any other
/// container has none.
json keys_of_container(const json& spec, const json& module) {
  json context = spec.at("context");
  if (spec.at("type") == "collections.namedtuple")
    return module.at("treespec_namedtuple_fields").at(context.get<std::string>()).at("field_names");
  // Most containers save their context as JSON text within the JSON.
  if (context.is_string() && context.get_ref<const std::string&>().starts_with('['))
    context = parse_bounded_json(context.get<std::string>());
  if (context.contains("dict_context")) return context.at("dict_context");
  // A dataclass lists the fields that have values, and then those that are None.
  if (context.is_array() && !context.empty() && context[0].is_array()) return context[0];
  return context;
}

std::vector<std::string> child_keys(const json& spec, const json& module) {
  const json keys = keys_of_container(spec, module);
  std::vector<std::string> result;
  const std::size_t count = spec.at("children_spec").size();
  for (std::size_t i = 0; i < count; ++i) {
    const json key = keys.is_array() && keys.size() == count ? keys[i] : json(i);
    result.push_back(key.is_string() ? key.get<std::string>() : key.dump());
  }
  return result;
}

void append_leaves(std::vector<std::string>& names, const json& spec, const std::string& path,
                   const json& module) {
  constexpr std::size_t kMostNameBytes = 1024;
  if (path.size() > kMostNameBytes) fail("an input or output has a name of over 1,024 bytes");
  if (spec.at("type").is_null()) return names.push_back(path);
  const std::vector<std::string> keys = child_keys(spec, module);
  for (std::size_t i = 0; i < keys.size(); ++i)
    append_leaves(names, spec.at("children_spec").at(i), child_name(path, keys[i]), module);
}

}  // namespace

LeafNames::LeafNames(const json& module) {
  const json& signature = module.at("module_call_graph").at(0).at("signature");
  const json in = parse_bounded_json(signature.at("in_spec").get<std::string>()).at(1);
  const json& positional = in.at("children_spec").at(0).at("children_spec");
  const json names = signature.value("forward_arg_names", json());
  for (std::size_t i = 0; i < positional.size(); ++i) {
    const std::string name = i < names.size() ? names.at(i).get<std::string>() : text("input_", i);
    append_leaves(inputs, positional.at(i), name, module);
  }
  append_leaves(inputs, in.at("children_spec").at(1), "", module);
  const json out = parse_bounded_json(signature.at("out_spec").get<std::string>()).at(1);
  const json keys = out.at("type").is_null() ? json() : keys_of_container(out, module);
  append_leaves(outputs, out, keys.is_array() ? "" : "output", module);
}

}  // namespace bigtorch::detail
