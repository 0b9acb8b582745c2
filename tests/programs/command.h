#pragma once

#include <sys/wait.h>

#include <nlohmann/json.hpp>

#include "support/files.h"

namespace bigtorch {

/// Runs one of our programs.
struct Command {
  /// Each word of `command` is one argument. `launcher` is shell text to put before it.
  explicit Command(const std::vector<std::string>& command, const std::string& launcher = {}) {
    const TempFolder folder;
    std::string line = "CUDA_VISIBLE_DEVICES= " + launcher + " '" BIGTORCH_BIN_DIR "'/";
    for (const auto& word : command) line += "'" + word + "' ";
    const int result =
        std::system(c10::str(line, ">", folder / "out", " 2>", folder / "err").c_str());
    status = WIFEXITED(result) ? WEXITSTATUS(result) : -1;
    out = read_bytes(folder / "out");
    err = read_bytes(folder / "err");
  }

  [[nodiscard]] testing::AssertionResult refused(const std::string& cause) const {
    return testing::AssertionResult(status == 1 && out.empty() &&
                                    err.find(cause) != std::string::npos)
           << status << ": " << err;
  }

  [[nodiscard]] bool shows(const std::string& text) const {
    return status == 0 && out.find(text) != std::string::npos;
  }
  [[nodiscard]] nlohmann::json json() const { return nlohmann::json::parse(out); }

  int status;
  std::string out;
  std::string err;
};

}  // namespace bigtorch
