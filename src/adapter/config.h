#pragma once

// PEFT's adapter_config.json.

#include <functional>
#include <string>
#include <vector>

#include "bigtorch/adapter.h"

namespace bigtorch::detail {

class LoraConfig {
 public:
  /// Throws CheckpointError, naming `origin`, for a defect and for a feature that is not supported.
  LoraConfig(const std::string& json, const std::string& origin);

  /// The text of a config with these options.
  [[nodiscard]] static std::string write(const AdapterOptions& options);

  /// `module` is a name in the model that the adapter was made for.
  [[nodiscard]] double rank(const std::string& module) const { return rank_.of(module); }
  [[nodiscard]] double scale(const std::string& module) const;

  double dropout = 0;
  bool fan_in_fan_out = false;
  std::vector<std::string> modules_to_save;

 private:
  /// A number that patterns may override for some modules. The first that matches counts.
  struct ByModule {
    double usual = 8;
    std::vector<std::pair<std::function<bool(const std::string&)>, double>> patterns;

    [[nodiscard]] double of(const std::string& module) const;
  };

  ByModule rank_;
  ByModule alpha_;
  bool use_rslora_ = false;
};

}  // namespace bigtorch::detail
