#pragma once

#include <bigtorch/checkpoint/gguf_metadata.h>

#include <filesystem>
#include <optional>
#include <string>

#include "cli/embedded_files.h"
#include "config.h"

namespace generate {

/// The JSON files of a transformers model. They lie in its folder, or in the GGUF file that
/// `bigtorch convert` made from that folder.
class ConfigFiles {
 public:
  explicit ConfigFiles(std::filesystem::path folder) : path_(std::move(folder)) {}
  ConfigFiles(std::filesystem::path file, const bigtorch::GgufMetadata& metadata)
      : path_(std::move(file)), in_gguf_(cli::files_in_gguf(metadata)) {}

  /// Nothing if there is no such file. A dangling link is an error.
  [[nodiscard]] std::optional<Config> find(const std::string& name) const {
    if (!in_gguf_) return Config::read_if_there(path_ / name);
    const auto text = in_gguf_->find(name);
    if (text == in_gguf_->end()) return std::nullopt;
    return Config::parse(text->second, origin(name));
  }

  [[nodiscard]] Config read(const std::string& name) const {
    if (!in_gguf_) return Config::read(path_ / name);
    if (const std::optional<Config> config = find(name)) return *config;
    throw std::runtime_error(path_.string() + " was made from a folder without " + name);
  }

  /// What errors call the file.
  [[nodiscard]] std::string origin(const std::string& name) const {
    return in_gguf_ ? name + " in " + path_.string() : (path_ / name).string();
  }

 private:
  std::filesystem::path path_;
  std::optional<cli::FilesByName> in_gguf_;
};

}  // namespace generate
