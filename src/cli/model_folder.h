#pragma once

// Copies the files that go with a model's weights from one folder to another.

#include <bigtorch/checkpoint/checkpoint.h>
#include <bigtorch/util/text_file.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <string>

#include "cli/embedded_files.h"

namespace cli {

/// JSON becomes UTF-8, however it was saved. Any other file keeps its bytes.
inline std::string read_model_file(const std::filesystem::path& path) {
  if (path.extension() == ".json") return bigtorch::read_text_file(path);
  std::ifstream in;
  if (std::filesystem::is_regular_file(path)) in.open(path, std::ios::binary);
  if (!in.is_open()) throw bigtorch::Error("cannot read " + path.string());
  return {std::istreambuf_iterator<char>(in), {}};
}

struct ModelFolder {
  FilesByName files{};
  /// What else the folder holds, apart from the checkpoint and hidden files.
  std::set<std::string> others{};
};

inline ModelFolder read_model_folder(const std::filesystem::path& folder,
                                     const bigtorch::Checkpoint& checkpoint) {
  ModelFolder result;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (is_model_file_name(name)) {
      result.files[name] = read_model_file(entry.path());
    } else if (!name.starts_with('.') && !name.ends_with(".metadata") &&
               !name.ends_with(".distcp")) {
      result.others.insert(name);
    }
  }
  result.others.erase(checkpoint.path().filename());
  for (const auto& shard : checkpoint.shards()) result.others.erase(shard.path.filename());
  // A config may name Python files of the folder as its classes.
  const bool has_own_code = std::ranges::any_of(result.files, [](const auto& file) {
    return file.second.find("\"auto_map\"") != std::string::npos;
  });
  std::erase_if(result.others, [&](const std::string& name) {
    if (!has_own_code || !name.ends_with(".py")) return false;
    result.files[name] = read_model_file(folder / name);
    return true;
  });
  return result;
}

/// Each file appears whole, and replaces a link rather than what the link points to.
inline void write_model_files(const FilesByName& files, const std::filesystem::path& folder) {
  for (const auto& [name, bytes] : files) {
    const std::filesystem::path partial = folder / ("." + name + ".partial");
    std::filesystem::remove(partial);
    std::ofstream out(partial, std::ios::binary);
    out << bytes;
    out.close();
    if (!out) throw bigtorch::Error("cannot write " + (folder / name).string());
    std::filesystem::rename(partial, folder / name);
  }
}

}  // namespace cli
