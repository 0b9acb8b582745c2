#pragma once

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

}  // namespace terminal
