#pragma once

#include <memory>

#include "config.h"
#include "language_model.h"

namespace generate {

/// GPT-2, Llama, Mistral, Qwen2 or Qwen3. Throws for a config that asks for anything that they do
/// not implement.
std::shared_ptr<LanguageModel> make_model(const Config& config);

}  // namespace generate
