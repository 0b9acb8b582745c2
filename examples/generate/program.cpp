#include "program.h"

#include <bigtorch/exported.h>

#include <set>

namespace generate {
namespace {

class ProgramModel : public LanguageModel {
 public:
  explicit ProgramModel(const std::filesystem::path& file)
      : program_(std::make_shared<bigtorch::ExportedModule>(file)), origin_(file) {
    program_->eval();
    const std::vector<bigtorch::ExportedInput> inputs = program_->inputs();
    if (inputs.empty() || inputs[0].dtype != torch::kLong || inputs[0].sizes.size() != 2)
      refuse("its first input is not token ids");
    std::size_t cached = 0;
    for (const bigtorch::ExportedInput& input : std::span(inputs).subspan(1)) {
      if (input.name == "cache." + std::to_string(cached) && input.sizes.size() == 4) {
        ++cached;
      } else if (input.name == "attention_mask" || input.name == "position_ids" ||
                 input.name == "logit_positions") {
        taken_.insert(input.name);
      } else {
        refuse("it has the unknown input " + Config::quote(input.name));
      }
    }
    if (cached % 2 != 0) refuse("its cache is not pairs of keys and values");
    layers_ = cached / 2;
    const std::vector<std::string> outputs = program_->output_names();
    if (outputs.empty()) refuse("it has no output");
    logits_ = (std::ranges::find(outputs, "logits") - outputs.begin()) % outputs.size();
  }

  torch::nn::Module& weights() override { return *program_; }

  torch::Tensor forward(const torch::Tensor& tokens, Cache& cache, std::int64_t last) override {
    if (cache.has_padding() &&
        !(taken_.contains("attention_mask") && taken_.contains("position_ids")))
      refuse("a batch needs the inputs attention_mask and position_ids. Try --batch-size 1");
    const std::vector<bigtorch::ExportedInput> wanted = program_->inputs();
    const std::int64_t count = tokens.size(1);
    const torch::Tensor ids = layers_ > 0 ? tokens : whole_text(tokens, cache);
    const std::vector<torch::Tensor> slots = reserve(wanted, cache, tokens);
    auto slot = slots.begin();
    std::vector<torch::Tensor> inputs{ids};
    for (const bigtorch::ExportedInput& input : std::span(wanted).subspan(1)) {
      const std::int64_t length = ids.size(1);
      if (input.name == "logit_positions") {
        inputs.push_back(torch::arange(length - last, length, torch::device(input.device)));
      } else if (input.name == "attention_mask") {
        inputs.push_back(
            cache.is_token(count, input.device).to(input.dtype).expand({ids.size(0), -1}));
      } else if (input.name == "position_ids") {
        inputs.push_back(positions(cache, count, input.device).expand({ids.size(0), -1}));
      } else {
        inputs.push_back(*slot++);
      }
    }
    const torch::Tensor logits = program_->forward(inputs)[logits_];
    if (logits.dim() != 3 || logits.size(1) < last)
      refuse("its output is not logits of the shape [batch, positions, vocabulary]");
    cache.length += count;
    return logits.slice(1, -last);
  }

 private:
  [[noreturn]] void refuse(const std::string& cause) const {
    throw std::runtime_error(origin_ + " cannot generate text: " + cause);
  }

  /// A program without a cache reads the whole text for each token, so the cache keeps the ids.
  static torch::Tensor whole_text(const torch::Tensor& tokens, Cache& cache) {
    const torch::Tensor as_slots = tokens.unsqueeze(1).unsqueeze(3);
    return cache.append(0, {as_slots, as_slots}).keys.select(3, 0).select(1, 0);
  }

  [[nodiscard]] torch::Tensor positions(const Cache& cache, std::int64_t count,
                                        torch::Device device) const {
    return layers_ > 0 ? cache.positions(count, device)
                       : (cache.is_token(count, device).cumsum(1) - 1).clamp_min(0);
  }

  /// The keys and values of each layer in turn. The program fills their last slots.
  static std::vector<torch::Tensor> reserve(const std::vector<bigtorch::ExportedInput>& inputs,
                                            Cache& cache, const torch::Tensor& tokens) {
    std::vector<torch::Tensor> slots;
    torch::Tensor keys;
    for (const bigtorch::ExportedInput& input : std::span(inputs).subspan(1)) {
      if (!input.name.starts_with("cache.")) continue;
      torch::Tensor like = torch::empty({tokens.size(0), input.sizes[1], 0, input.sizes[3]},
                                        torch::dtype(input.dtype).device(input.device));
      if (!keys.defined()) {
        keys = std::move(like);
        continue;
      }
      const KeysAndValues layer =
          cache.reserve(slots.size() / 2, {std::exchange(keys, {}), like}, tokens.size(1));
      slots.insert(slots.end(), {layer.keys, layer.values});
    }
    return slots;
  }

  std::shared_ptr<bigtorch::ExportedModule> program_;
  std::string origin_;
  /// The optional inputs that the program has.
  std::set<std::string> taken_;
  std::size_t layers_ = 0;
  /// The index of the output named "logits", or else 0.
  std::size_t logits_ = 0;
};

}  // namespace

std::shared_ptr<LanguageModel> open_program(const std::filesystem::path& file,
                                            const Config& config) {
  const Config text = config.has("text_config") ? config.child("text_config") : config;
  auto model = std::make_shared<ProgramModel>(file);
  model->vocab_size = text.size("vocab_size");
  model->max_positions =
      text.size_or("max_position_embeddings", text.size_or("n_positions", kWholeContext));
  return model;
}

}  // namespace generate
