// bigtorch-generate: greedy text generation from a Hugging Face folder or a GGUF file, within a
// memory budget.

#include <bigtorch/bigtorch.h>

#include <iomanip>

#include "cli/terminal.h"
#include "measure.h"
#include "model_files.h"
#include "models.h"

namespace generate {
namespace {

struct Arguments {
  std::string model;
  std::optional<std::string> prompt;
  Tokens token_ids;
  std::int64_t max_new_tokens = 32;
  std::string max_memory;
  std::string dtype;
  std::string compute_dtype;
  std::string quantize;
  std::string offload_folder;
  bool mmap = false;
  bool json = false;
};

/// Writes text as it comes: whole characters only, and no control codes but newline and tab.
class TextStream {
 public:
  void write(const std::string& bytes) {
    pending_ += bytes;
    const auto lead = std::find_if(pending_.rbegin(), pending_.rend(),
                                   [](unsigned char c) { return c < 0x80 || c >= 0xC0; });
    const int length =
        lead == pending_.rend() ? 0 : std::countl_one(static_cast<unsigned char>(*lead));
    if (length > lead - pending_.rbegin() + 1) return;
    for (std::string_view rest = pending_; !rest.empty();) {
      const std::string_view line = rest.substr(0, rest.find_first_of("\n\t"));
      std::cout << bigtorch::printable(line) << rest.substr(line.size(), 1);
      rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    }
    pending_.clear();
    std::cout.flush();
  }

 private:
  std::string pending_;
};

/// What the files call for, with the command line's choices over it.
bigtorch::LoadOptions load_options(const Arguments& arguments, bigtorch::LoadOptions options) {
  options.max_memory = bigtorch::parse_max_memory(arguments.max_memory);
  options.mmap = arguments.mmap;
  options.quantize = arguments.quantize;
  options.offload_folder = arguments.offload_folder;
  const auto dtype_if_given = [](const std::string& name) {
    return name.empty() ? std::nullopt : std::optional(bigtorch::parse_dtype(name));
  };
  if (!arguments.dtype.empty() || !arguments.compute_dtype.empty()) {
    options.dtype = dtype_if_given(arguments.dtype);
    options.compute_dtype = dtype_if_given(arguments.compute_dtype);
  }
  // A tensor that the model has no place for means that the config does not describe the weights.
  options.strict = true;
  if (!arguments.json) options.progress = terminal::progress_bar("loading");
  return options;
}

void check_prompt(const Tokens& prompt, std::int64_t new_tokens, const LanguageModel& model) {
  if (prompt.empty()) throw std::runtime_error("the prompt is empty");
  for (const std::int64_t token : prompt) {
    if (token >= 0 && token < model.vocab_size) continue;
    throw std::runtime_error(
        c10::str("token id ", token, " is outside the vocabulary of ", model.vocab_size));
  }
  if (std::ssize(prompt) + new_tokens - 1 > model.max_positions) {
    throw std::runtime_error(c10::str("the prompt's ", prompt.size(), " tokens and ", new_tokens,
                                      " new ones pass the model's ", model.max_positions,
                                      " positions"));
  }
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

void show_figures(const Tokens& tokens, const Stopwatch& watch, const bigtorch::LoadReport& report,
                  bool json) {
  if (json) {
    nlohmann::ordered_json result{{"token_ids", tokens}};
    watch.add_to(result);
    result["streamed_bytes"] = report.streamed_bytes;
    result["stall_s"] = report.counters().stall_seconds;
    std::cout << result.dump() << '\n';
    return;
  }
  std::cout << std::endl;
  std::cerr << std::setprecision(3) << '\n'
            << tokens.size() << " tokens, the first after " << watch.ready_seconds() << " s";
  if (const auto step = watch.seconds_per_token())
    std::cerr << ", then " << 1 / *step << " tokens/s";
  std::cerr << '\n';
}

void run(const Arguments& arguments) {
  const ModelFiles files = open_model(arguments.model);
  std::optional<Tokenizer> tokenizer;
  if (arguments.prompt) tokenizer = files.tokenizer();
  const Tokens prompt = tokenizer ? tokenizer->encode(*arguments.prompt) : arguments.token_ids;
  const Tokens stops = tokenizer ? files.rules.stops : Tokens();

  Stopwatch watch;
  const auto model = bigtorch::init_empty_weights([&] { return make_model(files.config); });
  files.config.note_unread();
  check_prompt(prompt, arguments.max_new_tokens, *model);
  const auto report = bigtorch::load_checkpoint_and_dispatch(
      *model, files.path, load_options(arguments, files.options));
  watch.mark();

  TextStream out;
  if (!arguments.json) {
    show_placement(report);
    out.write(arguments.prompt.value_or(""));
  }
  const auto on_token = [&](std::int64_t token) {
    watch.mark();
    if (std::count(stops.begin(), stops.end(), token) > 0) return false;
    if (!arguments.json)
      out.write(tokenizer ? tokenizer->decode(token) : std::to_string(token) + " ");
    return true;
  };
  const Tokens tokens = greedy(*model, files.rules, prompt, arguments.max_new_tokens, on_token);
  show_figures(tokens, watch, report, arguments.json);
}

void define(CLI::App& app, Arguments& arguments) {
  app.description("Greedy generation with GPT-2, Llama, Mistral or Qwen, within a memory budget.");
  app.add_option("model", arguments.model,
                 "A Hugging Face folder, a model id in the local cache, or a GGUF file")
      ->required();
  auto* input = app.add_option_group("input")->require_option(1);
  input->add_option("--prompt", arguments.prompt, "The text to continue");
  input->add_option("--token-ids", arguments.token_ids, "As in 1,2,3. Makes exactly N tokens")
      ->delimiter(',')
      ->allow_extra_args(false);
  app.add_option("--max-new-tokens", arguments.max_new_tokens)
      ->check(CLI::Range(1, 1 << 24))
      ->capture_default_str();
  app.add_option("--max-memory", arguments.max_memory,
                 "As in 0=10GiB,cpu=2GB. Default: what is free");
  app.add_option("--dtype", arguments.dtype, "Default: the checkpoint's");
  app.add_option("--compute-dtype", arguments.compute_dtype,
                 "Convert weights to this as they are used");
  app.add_option("--quantize", arguments.quantize, "q8_0 or q4_k: quantise matrices as they load");
  app.add_option("--offload-folder", arguments.offload_folder,
                 "For weights that --quantize makes and that do not fit");
  app.add_flag("--mmap", arguments.mmap, "Use the file's pages instead of reading it");
  app.add_flag("--json", arguments.json, "Print token ids and figures as JSON");
  app.callback([&] { run(arguments); });
}

}  // namespace
}  // namespace generate

int main(int argc, char** argv) {
  generate::Arguments arguments;
  return terminal::run_program("bigtorch-generate", argc, argv,
                               [&](CLI::App& app) { generate::define(app, arguments); });
}
