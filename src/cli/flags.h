#pragma once

// The command-line flags that several commands have.

#include <bigtorch/checkpoint/checkpoint.h>
#include <bigtorch/offload/load_options.h>

#include <CLI/CLI.hpp>

namespace terminal {

/// The flags with which each program picks one set of weights from a model.
inline void add_location_flags(CLI::App& app, bigtorch::CheckpointOptions& options) {
  app.add_option("--variant", options.variant, "As in fp16, for model.fp16.safetensors");
  app.add_option("--revision", options.revision,
                 "A branch, tag or commit of a model in the local cache");
  app.add_option("--subfolder", options.subfolder,
                 "The model's folder with the weights, as in unet");
}

inline void copy_location(const bigtorch::CheckpointOptions& from, bigtorch::LoadOptions& to) {
  to.variant = from.variant;
  to.revision = from.revision;
  to.subfolder = from.subfolder;
}

inline void add_max_memory_flag(CLI::App& app, std::string& budgets) {
  app.add_option("--max-memory", budgets, "As in 0=10GiB,cpu=2GB. Default: what is free");
}

/// The dtype that a flag names, or nothing if the flag was not given.
inline std::optional<at::ScalarType> dtype_if_given(const std::string& name) {
  return name.empty() ? std::nullopt : std::optional(bigtorch::parse_dtype(name));
}

}  // namespace terminal
