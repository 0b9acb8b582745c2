#pragma once

#include <unistd.h>

#include <fstream>

#include "support/expect.h"

namespace bigtorch {

namespace fs = std::filesystem;

inline fs::path fixture(const std::string& name) {
  return fs::path(BIGTORCH_SOURCE_DIR) / "tests/fixtures" / name;
}

/// What each file in fixtures/sample holds, as tests/python/make_fixtures.py defines it.
inline StateDict sample() {
  return {{"layer.weight", torch::arange(12.0).view({3, 4}) / 4},
          {"layer.bias", torch::arange(3.0).to(at::kBFloat16)},
          {"steps", torch::tensor(7)},
          {"nothing", torch::zeros({0, 2})}};
}

class TempFolder {
 public:
  explicit TempFolder(const fs::path& parent = fs::temp_directory_path()) {
    std::string name = parent / "bigtorch-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
    path = name;
  }
  ~TempFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  operator const fs::path&() const { return path; }
  fs::path operator/(const fs::path& name) const { return path / name; }

  fs::path write(const fs::path& name, const std::string& bytes) const {
    fs::create_directories((path / name).parent_path());
    std::ofstream(path / name, std::ios::binary) << bytes;
    return path / name;
  }

  fs::path save(const StateDict& tensors, const SaveOptions& options = {}) const {
    LazyTensors lazy;
    for (const auto& [name, tensor] : tensors) lazy.set(name, LazyTensor(tensor));
    save_tensors(lazy, path, options);
    return path;
  }

  void copy(const fs::path& folder) const { fs::copy(folder, path, fs::copy_options::recursive); }

  [[nodiscard]] Names list() const {
    Names names;
    for (const auto& entry : fs::directory_iterator(path)) names.push_back(entry.path().filename());
    std::sort(names.begin(), names.end());
    return names;
  }

  fs::path path;
};

inline std::string read_bytes(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

inline std::string safetensors_file(const std::string& header, const std::string& data = "") {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

}  // namespace bigtorch
