#pragma once

#include <filesystem>
#include <memory>

#include "config.h"
#include "language_model.h"

namespace generate {

/// A model that runs a program of bigtorch_export.py, or any other that takes token ids and gives
/// logits. Only the size of the vocabulary and of the context come from `config`.
std::shared_ptr<LanguageModel> open_program(const std::filesystem::path& file,
                                            const Config& config);

}  // namespace generate
