#include "models.h"

#include "gpt2.h"
#include "llama.h"

namespace generate {

std::shared_ptr<LanguageModel> make_model(const Config& config) {
  config.require("quantization_config", nullptr);
  const auto type = config.get<std::string>("model_type");
  if (type == "gpt2") return std::make_shared<Gpt2>(config);
  if (type == "llama") return std::make_shared<Llama>(config);
  config.refuse("the model type '" + type + "' is not implemented; gpt2 and llama are");
}

}  // namespace generate
