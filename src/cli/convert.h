#pragma once

#include <bigtorch/checkpoint/packing.h>
#include <bigtorch/checkpoint/save.h>

#include "cli/converted_config.h"
#include "cli/flags.h"
#include "cli/inspect.h"
#include "cli/model_folder.h"

namespace cli {

struct ConvertArguments {
  std::filesystem::path out;
  std::string dtype;
  std::string quantize;
  std::string max_shard_size = "5GB";
};

/// Prints nothing if there are no names.
inline void print_names(const char* label, const std::set<std::string>& names) {
  const char* separator = label;
  for (const std::string& name : names)
    std::cout << std::exchange(separator, ", ") << bigtorch::printable(name);
  if (!names.empty()) std::cout << '\n';
}

inline std::set<std::string> keys_in(const std::map<std::string, std::string>& map) {
  std::set<std::string> keys;
  for (const auto& [key, value] : map) keys.insert(key);
  return keys;
}

/// The number of quantised weights that the checkpoint lists as their values.
inline std::int64_t count_decoded(const bigtorch::Checkpoint& checkpoint) {
  return std::ranges::count_if(checkpoint.tensors(), [](const auto& item) {
    return bigtorch::packing_of(item.second).has_value();
  });
}

/// Whether it lists a quantised weight as its codes.
inline bool lists_codes(const bigtorch::Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.tensors(),
                             [](const auto& item) { return bigtorch::holds_codes(item.second); });
}

/// What goes with the checkpoint, which was opened as `source`. One file that is named by itself
/// may have nothing to do with the others in its folder, but config.json says what its codes mean.
inline ModelFolder companions_of(const bigtorch::Checkpoint& checkpoint,
                                 const std::filesystem::path& source) {
  const bool is_folder = std::filesystem::is_directory(source);
  const std::filesystem::path folder = is_folder ? source : source.parent_path() / ".";
  ModelFolder companions;
  if (is_folder || source.extension() == ".json") {
    companions = read_model_folder(folder, checkpoint);
  } else if (lists_codes(checkpoint) && std::filesystem::exists(folder / "config.json")) {
    companions.files["config.json"] = read_model_file(folder / "config.json");
  }
  companions.files.merge(files_in_gguf(checkpoint.gguf()));
  return companions;
}

inline void print_conversion(const bigtorch::Checkpoint& checkpoint, const ModelFolder& companions,
                             const std::filesystem::path& out) {
  std::cout << "wrote " << checkpoint.tensors().size() << " tensors to "
            << bigtorch::printable(out.string()) << '\n';
  print_left_out(checkpoint);
  auto metadata = checkpoint.metadata();
  metadata.erase("format");
  print_names("left out: the header's metadata ", keys_in(metadata));
  print_names("copied: ", keys_in(companions.files));
  print_names("not copied: ", companions.others);
}

/// Writes one GGUF file, which has the model's config and tokenizer in its metadata.
inline std::filesystem::path write_quantised(const bigtorch::Checkpoint& checkpoint,
                                             ModelFolder& companions,
                                             const ConvertArguments& arguments) {
  std::filesystem::path out = arguments.out;
  if (out.extension() != ".gguf") out /= "model.gguf";
  FilesByName left = companions.files;
  const bigtorch::GgufMetadata metadata =
      checkpoint.gguf().empty() ? move_into_gguf(left) : checkpoint.gguf();
  for (const auto& [name, bytes] : files_in_gguf(metadata)) left.erase(name);
  for (const auto& [name, bytes] : left) {
    companions.files.erase(name);
    companions.others.insert(name);
  }
  bigtorch::save_gguf(checkpoint.tensors(), out,
                      {arguments.quantize, metadata, terminal::progress_bar("writing")});
  return out;
}

inline bigtorch::Checkpoint open_to_convert(const std::string& name,
                                            bigtorch::CheckpointOptions options,
                                            const ConvertArguments& arguments) {
  // A GGUF file that is rewritten as one must keep its names.
  options.keep_gguf_names = !arguments.quantize.empty();
  bigtorch::Checkpoint checkpoint(name, options);
  // A save that would cast codes refuses them, and says why they were not decoded.
  const bool casts = !arguments.quantize.empty() || !arguments.dtype.empty();
  if (casts || !lists_codes(checkpoint) || count_decoded(checkpoint) == 0) return checkpoint;
  // config.json describes all the quantised weights, so it would not be true of a mix.
  std::cerr << "note: some quantised weights cannot be decoded, so all are copied as codes\n";
  options.keep_codes = true;
  return bigtorch::Checkpoint(name, options);
}

inline void convert(const std::string& name, const bigtorch::CheckpointOptions& location,
                    const ConvertArguments& arguments) {
  const bigtorch::Checkpoint checkpoint = open_to_convert(name, location, arguments);
  const bool quantises = !arguments.quantize.empty();
  if (!quantises && arguments.out.extension() == ".gguf")
    throw bigtorch::Error("a GGUF file is written only with --quantize");
  bigtorch::SaveOptions options{.max_shard_size = arguments.max_shard_size,
                                .progress = terminal::progress_bar("writing")};
  options.dtype = terminal::dtype_if_given(arguments.dtype);
  const std::int64_t decoded = count_decoded(checkpoint);
  ModelFolder companions = companions_of(checkpoint, bigtorch::resolve_model_path(name, location));
  describe_converted_weights(
      companions.files,
      {.dtype = options.dtype ? bigtorch::dtype_name(*options.dtype) : "", .decodes = decoded > 0});
  if (quantises) {
    const std::filesystem::path file = write_quantised(checkpoint, companions, arguments);
    print_conversion(checkpoint, companions, file);
    if (decoded > 0) {
      std::cout << "weights that were quantised already: " << decoded
                << " (quantising them again adds to their error)\n";
    }
    return;
  }
  bigtorch::save_tensors(checkpoint.tensors(), arguments.out, options);
  write_model_files(companions.files, arguments.out);
  print_conversion(checkpoint, companions, arguments.out);
  if (!checkpoint.gguf().empty() && !companions.files.contains("config.json"))
    std::cout << "left out: the GGUF metadata, which has the model's settings and tokenizer\n";
  if (decoded > 0 && checkpoint.gguf().empty()) {
    std::cout << "quantised weights written as their values: " << decoded
              << " (--keep-codes copies their codes and scales instead)\n";
  }
}

}  // namespace cli
