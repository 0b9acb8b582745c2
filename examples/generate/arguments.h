#pragma once

// The command line of bigtorch-generate.

#include "cli/flags.h"
#include "generator.h"

namespace generate {

/// A model's name, and what the command line says about its weights.
struct ModelArguments {
  std::string name;
  std::string dtype;
  std::string compute_dtype;
  std::string quantize;
};

struct Arguments {
  ModelArguments model;
  bigtorch::CheckpointOptions location;
  ModelArguments draft;
  std::vector<std::string> prompts;
  std::vector<Tokens> token_ids;
  GeneratorOptions generation{.seed = std::random_device()()};
  std::optional<double> temperature;
  std::string max_memory;
  std::string offload_folder;
  std::string program;
  std::string adapter;
  bool mmap = false;
  bool multiply_on_cpu = false;
  bool json = false;
  bool summary = false;
  /// The budgets, if the model shares them with a draft.
  std::optional<bigtorch::MemoryPool> pool;
  bool mpi = false;
  std::optional<bigtorch::Ranks> ranks;
};

inline void define_input(CLI::App& app, Arguments& arguments) {
  // Each is taken as it comes. As a list, CLI11 would cut up a prompt such as "[a, b]".
  auto* input = app.add_option_group("input")->require_option(1);
  input
      ->add_option_function<std::string>(
          "--prompt", [&](const std::string& text) { arguments.prompts.push_back(text); },
          "The text to continue. Repeat it for a batch")
      ->trigger_on_parse();
  input
      ->add_option_function<Tokens>(
          "--token-ids", [&](const Tokens& ids) { arguments.token_ids.push_back(ids); },
          "As in 1,2,3. Makes exactly N tokens. Repeat it for a batch")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->trigger_on_parse();
}

inline void define_generation(CLI::App& app, Arguments& arguments) {
  GeneratorOptions& options = arguments.generation;
  app.add_option("--max-new-tokens", options.max_new_tokens)
      ->check(CLI::Range(1, 1 << 24))
      ->capture_default_str();
  app.add_option("--batch-size", options.batch_size, "The most prompts at a time. Default: all")
      ->check(CLI::Range(1, 1 << 24));
  app.add_option("--temperature", arguments.temperature,
                 "Default: 0, which is greedy, or 1 with --top-k or --top-p");
  app.add_option("--top-k", options.sampling.top_k, "Sample from this many of the best tokens");
  app.add_option("--top-p", options.sampling.top_p,
                 "Sample from the best tokens that have this probability together");
  app.add_option("--seed", options.seed, "For sampling. Default: a random one");
  auto* draft = app.add_option("--draft", arguments.draft.name,
                               "A smaller model or a quantised copy that proposes tokens, or "
                               "'lookup' to take them from the text so far");
  app.add_option("--draft-quantize", arguments.draft.quantize, "As --quantize, for the draft")
      ->needs(draft);
  app.add_option("--draft-tokens", options.proposals,
                 "The proposals for each pass. Default: chosen from measurements")
      ->needs(draft);
}

inline void define_flags(CLI::App& app, Arguments& arguments) {
  app.description(
      "Generates text with GPT-2, Llama, Mistral, Qwen or an exported program, within a "
      "memory budget.");
  app.add_option("model", arguments.model.name,
                 "A Hugging Face folder, a model id in the local cache, or a GGUF file")
      ->required();
  terminal::add_location_flags(app, arguments.location);
  app.add_option("--program", arguments.program,
                 "A .pt2 file from bigtorch_export.py, to run in place of the built-in model");
  app.add_option("--adapter", arguments.adapter, "A LoRA adapter for the model, as PEFT saves it");
  define_input(app, arguments);
  define_generation(app, arguments);
  terminal::add_max_memory_flag(app, arguments.max_memory);
  app.add_option("--dtype", arguments.model.dtype, "Default: the checkpoint's");
  app.add_option("--compute-dtype", arguments.model.compute_dtype,
                 "Convert weights to this as they are used. Default: the faster for the machine");
  app.add_option("--quantize", arguments.model.quantize,
                 "q8_0 or q4_k: quantise matrices as they load");
  app.add_option("--offload-folder", arguments.offload_folder,
                 "For weights that --quantize makes and that do not fit");
  app.add_flag("--mmap", arguments.mmap, "Use the file's pages instead of reading it");
  app.add_flag("--multiply-on-cpu", arguments.multiply_on_cpu,
               "With a GPU, let the CPU compute each token's products with the weights in RAM");
  app.add_flag("--summary", arguments.summary, "Say where the time and the bytes went");
  app.add_flag("--json", arguments.json, "Print token ids and figures as JSON");
  app.add_flag("--mpi", arguments.mpi, "Share the model among the ranks that mpirun started");
}

}  // namespace generate
