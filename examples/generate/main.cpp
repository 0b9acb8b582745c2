// bigtorch-generate: text generation from a Hugging Face folder or a GGUF file, within a memory
// budget.

#include <bigtorch/adapter.h>

#include "arguments.h"
#include "figures.h"
#include "job.h"
#include "loading.h"
#include "output.h"
#include "program.h"

namespace generate {
namespace {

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

void run_alone_or_as_rank(Arguments& arguments) {
  if (!arguments.mpi) return run(arguments);
  run_as_rank([&](const bigtorch::Ranks& ranks) {
    arguments.ranks = ranks;
    run(arguments);
  });
}

}  // namespace
}  // namespace generate

int main(int argc, char** argv) {
  generate::Arguments arguments;
  const int status = terminal::run_program("bigtorch-generate", argc, argv, [&](CLI::App& app) {
    generate::define_flags(app, arguments);
    app.callback([&] { generate::run_alone_or_as_rank(arguments); });
  });
  generate::end_job_unless_joined(argc, argv);
  return status;
}
