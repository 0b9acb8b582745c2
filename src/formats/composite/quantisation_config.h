#pragma once

// What JSON says about quantised weights: a model's config.json, and bitsandbytes' quant_state.

#include <array>
#include <filesystem>
#include <string>
#include <vector>

#include "bigtorch/detail/core/geometry.h"

namespace bigtorch::detail {

/// The "quantization_config" of config.json, as far as the values of weights depend on it.
struct QuantisationConfig {
  /// Its "quant_method". Empty if there is no such config.
  std::string method{};
  /// The variant of GPTQ or AWQ, if it names one.
  std::string variant{};
  /// The rows and columns of each kind of block that it names. 0 stands for all.
  std::vector<std::array<std::int64_t, 2>> blocks{};
  /// Each width of integer codes that it names.
  std::vector<std::int64_t> bits{};
  /// Whether every weight has zero points, and whether every weight has group indices.
  bool needs_zeros = false;
  bool needs_groups = false;
  /// Whether the weights are rotated, so that the model must rotate their inputs too.
  bool has_transforms = false;
};

/// An empty `file`, or one that does not exist, gives an empty config.
[[nodiscard]] QuantisationConfig read_quantisation_config(const std::filesystem::path& file);

struct BitsandbytesState {
  Shape sizes{};
  std::int64_t block_size = 0;
  /// 0 unless the scales are quantised too.
  std::int64_t nested_block_size = 0;
  double nested_offset = 0;
};

/// Throws CheckpointError, naming `origin`. Each size is at least 1 and below 2^31.
[[nodiscard]] BitsandbytesState parse_bitsandbytes_state(const std::string& json,
                                                         const std::string& origin);

}  // namespace bigtorch::detail
