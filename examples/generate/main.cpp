// bigtorch-generate: text generation from a Hugging Face folder or a GGUF file, within a memory
// budget.

#include <ATen/cpu/Utils.h>
#include <bigtorch/bigtorch.h>

#include <iomanip>

#include "cli/flags.h"
#include "cli/terminal.h"
#include "job.h"
#include "measure.h"
#include "model_files.h"
#include "models.h"
#include "output.h"
#include "program.h"

namespace generate {
namespace {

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

/// Whether weights of this dtype are multiplied faster in fp32, as they are by a CPU that has no
/// instructions for it. They stay as they are in memory.
bool is_faster_in_fp32(std::optional<at::ScalarType> dtype, const bigtorch::MaxMemory& budgets) {
  if (dtype && !at::isReducedFloatingType(*dtype)) return false;
  for (const auto& [device, bytes] : bigtorch::get_max_memory(budgets))
    if (device.is_accelerator()) return false;
  auto cpu = at::cpu::get_cpu_capabilities();
  const auto has = [&](const char* name) { return cpu[name].isBool() && cpu[name].toBool(); };
  return dtype == at::kHalf || !(has("avx512_bf16") || has("amx_bf16") || has("bf16"));
}

bool on_any_rank(bool condition, const std::optional<bigtorch::Ranks>& ranks) {
  return ranks ? std::ranges::max(ranks->all_gather(condition ? 1 : 0)) > 0 : condition;
}

/// What the files call for, with the command line's choices over it.
bigtorch::LoadOptions load_options(const Arguments& arguments, const ModelArguments& model,
                                   bigtorch::LoadOptions options) {
  const bigtorch::MaxMemory budgets = bigtorch::parse_max_memory(arguments.max_memory);
  options.pool = arguments.pool;
  if (!options.pool) options.max_memory = budgets;
  options.multiply_on_cpu = arguments.multiply_on_cpu;
  options.mmap = arguments.mmap;
  options.ranks = arguments.ranks;
  options.quantize = model.quantize;
  options.offload_folder = arguments.offload_folder;
  if (!model.dtype.empty() || !model.compute_dtype.empty()) {
    options.dtype = terminal::dtype_if_given(model.dtype);
    options.compute_dtype = terminal::dtype_if_given(model.compute_dtype);
  } else if (on_any_rank(is_faster_in_fp32(options.dtype, budgets), arguments.ranks)) {
    options.compute_dtype = at::kFloat;
  }
  // A tensor that the model has no place for means that the config does not describe the weights.
  options.strict = true;
  if (!arguments.json) options.progress = terminal::progress_bar("loading");
  return options;
}

std::shared_ptr<LanguageModel> empty_model(const ModelFiles& files) {
  return bigtorch::init_empty_weights([&] { return make_model(files.config); });
}

bigtorch::LoadReport load_model(LanguageModel& model, const ModelFiles& files,
                                const Arguments& arguments, const ModelArguments& choices) {
  return bigtorch::load_checkpoint_and_dispatch(model.weights(), files.path,
                                                load_options(arguments, choices, files.options));
}

/// The draft and the model take turns, so each would look idle to the pool and lose its memory to
/// the other. A draft that leaves the model a quarter of the first device is therefore fixed there.
std::shared_ptr<LanguageModel> load_draft_model(const ModelFiles& files,
                                                const Arguments& arguments) {
  // Its weights outlive the generator's pass, which is in inference mode.
  const c10::InferenceMode ordinary(false);
  const auto [device, budget] = *arguments.pool->max_memory().begin();
  ModelFiles fixed = files;
  fixed.options.device_map = bigtorch::DeviceMap{{"", device}};
  auto model = empty_model(files);
  bool is_fixed = false;
  try {
    is_fixed =
        load_model(*model, fixed, arguments, arguments.draft).resident_bytes < budget / 4 * 3;
  } catch (const bigtorch::BudgetError&) {
    is_fixed = false;
  }
  if (!is_fixed) load_model(*(model = empty_model(files)), files, arguments, arguments.draft);
  return model;
}

/// A draft model opens the pool, which the model then joins.
std::shared_ptr<Draft> load_draft(Arguments& arguments) {
  if (arguments.draft.name.empty()) return nullptr;
  if (arguments.draft.name == "lookup") return std::make_shared<LookupDraft>();
  const ModelFiles files = open_model(arguments.draft.name);
  arguments.pool.emplace(bigtorch::parse_max_memory(arguments.max_memory));
  const auto model = load_draft_model(files, arguments);
  files.config.note_unread();
  // A progress bar would break into the text.
  Arguments silent = arguments;
  silent.json = true;
  return std::make_shared<ModelDraft>(model, [=] { return load_draft_model(files, silent); });
}

GeneratorOptions generator_options(const Arguments& arguments, const ModelFiles& files) {
  GeneratorOptions options = arguments.generation;
  options.rules = files.rules;
  options.ends_at_stop = arguments.token_ids.empty();
  const bool is_filtered = options.sampling.top_k != 0 || options.sampling.top_p != 1;
  options.sampling.temperature = arguments.temperature.value_or(is_filtered ? 1 : 0);
  if (const auto ranks = arguments.ranks) {
    options.agree = [ranks](std::int64_t value) { return ranks->all_gather(value)[0]; };
    options.seed = options.agree(static_cast<std::int64_t>(options.seed));
  }
  return options;
}

void show_placement(const bigtorch::LoadReport& report) {
  std::cerr << "resident " << terminal::human_bytes(report.resident_bytes) << ", streamed "
            << terminal::human_bytes(report.streamed_bytes) << " through a window of "
            << terminal::human_bytes(report.window_bytes) << ";";
  for (const auto& [device, bytes] : report.counters().peak_bytes) {
    std::cerr << (device.is_accelerator() ? " gpu " : " ") << device << ": "
              << terminal::human_bytes(bytes);
  }
  std::cerr << "\n\n";
}

/// The sums over all steps.
struct Totals {
  std::int64_t tokens = 0;
  std::int64_t passes = 0;
  std::int64_t proposed = 0;
  std::int64_t accepted = 0;

  void add(const Step& step, Stopwatch& watch) {
    std::int64_t made = 0;
    for (const auto& [number, text] : step.tokens) made += std::ssize(text);
    watch.mark(step.is_first ? 0 : made);
    *this = {tokens + made, passes + 1, proposed + step.proposed, accepted + step.accepted};
  }
};

void show_figures(const Totals& totals, const Stopwatch& watch, const GeneratorOptions& options) {
  std::cerr << std::setprecision(3) << '\n'
            << totals.tokens << " tokens, the first after " << watch.ready_seconds() << " s";
  if (const auto step = watch.seconds_per_token())
    std::cerr << ", then " << 1 / *step << " tokens/s";
  if (totals.proposed > 0)
    std::cerr << "; " << totals.accepted << " of " << totals.proposed << " proposals accepted";
  if (options.sampling.temperature > 0) std::cerr << "; seed " << options.seed;
  std::cerr << '\n';
}

void add_figures_of_each_rank(nlohmann::ordered_json& result, const bigtorch::LoadReport& report,
                              const bigtorch::Ranks& ranks) {
  nlohmann::ordered_json own = result;
  own["resident_bytes"] = report.resident_bytes;
  own["bytes_read"] = report.counters().bytes_read;
  for (const char* key : {"resident_bytes", "streamed_bytes", "bytes_read",
                          "disk_read_bytes_per_token", "peak_rss_bytes", "baseline_rss_bytes"}) {
    const std::vector<std::int64_t> all = ranks.all_gather(own.value(key, std::int64_t{0}));
    for (std::size_t rank = 0; rank < all.size(); ++rank) result["ranks"][rank][key] = all[rank];
  }
}

void show_json(const std::vector<Tokens>& texts, const Totals& totals, const Stopwatch& watch,
               const GeneratorOptions& options, const bigtorch::LoadReport& report,
               const std::optional<bigtorch::Ranks>& ranks) {
  nlohmann::ordered_json result{{"token_ids", texts}};
  if (texts.size() == 1) result["token_ids"] = texts[0];
  watch.add_to(result);
  result["streamed_bytes"] = report.streamed_bytes;
  result["stall_s"] = report.counters().stall_seconds;
  result["passes"] = totals.passes;
  result["proposed"] = totals.proposed;
  result["accepted"] = totals.accepted;
  if (options.sampling.temperature > 0) result["seed"] = options.seed;
  if (ranks) add_figures_of_each_rank(result, report, *ranks);
  std::cout << result.dump() << '\n';
}

void run(Arguments& arguments) {
  // cuDNN's attention makes a new plan for each length of the text, which takes longer than a
  // token.
  at::globalContext().setSDPUseCuDNN(false);
  // In a port, each layer's activations have the sizes of the last one's, so the heap reuses them
  // well. An exported program's would leave gaps in it.
  if (arguments.program.empty()) terminal::keep_the_heap_small(8 << 20);
  const ModelFiles files = open_model(arguments.model.name, arguments.location);
  std::optional<Tokenizer> tokenizer;
  std::vector<Tokens> prompts = arguments.token_ids;
  if (prompts.empty()) {
    tokenizer = files.tokenizer();
    for (const std::string& text : arguments.prompts) prompts.push_back(tokenizer->encode(text));
  }

  Stopwatch watch;
  const auto model = arguments.program.empty() ? empty_model(files)
                                               : open_program(arguments.program, files.config);
  if (arguments.program.empty()) files.config.note_unread();
  GeneratorOptions options = generator_options(arguments, files);
  // Mistakes show before the weights are read.
  for (const Tokens& prompt : prompts) Generator(model, options).check(prompt);
  options.draft = load_draft(arguments);
  const auto report = load_model(*model, files, arguments, arguments.model);
  std::optional<bigtorch::AdapterGuard> adapted;
  if (!arguments.adapter.empty())
    adapted.emplace(bigtorch::load_adapter(model->weights(), arguments.adapter), /*strength=*/1);
  watch.mark();

  std::optional<Printer> printer;
  if (!arguments.json) {
    show_placement(report);
    printer.emplace(tokenizer ? arguments.prompts : std::vector<std::string>(prompts.size()),
                    tokenizer, files.rules.stops);
  }
  Totals totals;
  const auto texts = Generator(model, options).generate(prompts, [&](const Step& step) {
    totals.add(step, watch);
    if (printer) printer->add(step);
  });
  arguments.json ? show_json(texts, totals, watch, options, report, arguments.ranks)
                 : show_figures(totals, watch, options);
  if (arguments.summary)
    std::cerr << (arguments.pool ? arguments.pool->summary() : report.counters.summary());
}

void define_input(CLI::App& app, Arguments& arguments) {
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

void define_generation(CLI::App& app, Arguments& arguments) {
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

void define(CLI::App& app, Arguments& arguments) {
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
  app.callback([&] {
    if (!arguments.mpi) return run(arguments);
    run_as_rank([&](const bigtorch::Ranks& ranks) {
      arguments.ranks = ranks;
      run(arguments);
    });
  });
}

}  // namespace
}  // namespace generate

int main(int argc, char** argv) {
  generate::Arguments arguments;
  const int status = terminal::run_program(
      "bigtorch-generate", argc, argv, [&](CLI::App& app) { generate::define(app, arguments); });
  generate::end_job_unless_joined(argc, argv);
  return status;
}
