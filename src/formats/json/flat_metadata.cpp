// {"version": 1, "policy": TEXT, "tensors": {NAME: {"offset", "dtype", "shape", "strides"}}}

#include "bigtorch/flat/flatten.h"
#include "formats/json/tensor_fields.h"

namespace bigtorch {

std::string to_json(const FlatMetadata& metadata) {
  std::string tensors;
  for (const auto& [name, entry] : metadata.tensors) {
    tensors += (tensors.empty() ? "" : ",") + detail::json_string(name) + ":";
    tensors += detail::dump_json({{"offset", entry.offset},
                                  {"dtype", dtype_name(entry.dtype)},
                                  {"shape", entry.sizes},
                                  {"strides", entry.strides}});
  }
  return R"({"version":1,"policy":)" + detail::json_string(metadata.policy) + R"(,"tensors":{)" +
         tensors + "}}";
}

FlatMetadata flat_metadata_from_json(std::string_view json) {
  const std::string origin = "the flat model's metadata";
  FlatMetadata metadata;
  std::int64_t version = 0;
  detail::walk_tensors(
      json, origin, 2, [](const detail::JsonPath& path) { return path[0] == "tensors"; },
      [&](const detail::TensorFields& fields) {
        const auto list = [&](const char* key) {
          return at::IntArrayRef(detail::required(fields.lists, key, fields, origin)).vec();
        };
        const auto offset = list("#offset");
        const FlatEntry entry{offset.size() == 1 ? offset[0] : -1,
                              detail::required_dtype(fields, &detail::DtypeNames::python, origin),
                              list("shape"), list("strides")};
        if (!metadata.tensors.set(fields.name, entry))
          detail::fail<CheckpointError>(origin, " lists '", fields.name, "' twice");
      },
      [&](const detail::JsonPath& path, const detail::JsonValue& value) {
        if (path.size() > 1)
          detail::fail<CheckpointError>(origin, " has a malformed entry '", path.back(), "'");
        if (path[0] == "policy") metadata.policy = value.text;
        if (path[0] == "version") version = value.count;
      });
  if (version != 1)
    detail::fail<CheckpointError>(origin, " has version ", version,
                                  ", and this library reads version 1");
  return metadata;
}

}  // namespace bigtorch
