// bigtorch: inspect, plan for and convert checkpoints.

#include <bigtorch/checkpoint/save.h>

#include "inspect.h"
#include "plan.h"
#include "run.h"

namespace cli {
namespace {

struct Arguments {
  std::string path;
  std::optional<std::string> key;
  bool allow_partial = false;
  bool keep_codes = false;
  bool json = false;
  std::string max_memory;
  std::string program;
  std::string out;
  std::string dtype;
  std::string quantize;
  std::string max_shard_size = "5GB";

  [[nodiscard]] bigtorch::Checkpoint open() const {
    // A GGUF file that is rewritten as one must keep its names.
    return bigtorch::Checkpoint(path, {.key = key,
                                       .keep_gguf_names = !quantize.empty(),
                                       .allow_partial = allow_partial,
                                       .keep_codes = keep_codes});
  }
};

void convert(const Arguments& arguments) {
  bigtorch::SaveOptions options{.max_shard_size = arguments.max_shard_size,
                                .progress = terminal::progress_bar("writing")};
  if (!arguments.dtype.empty()) options.dtype = bigtorch::parse_dtype(arguments.dtype);
  const bigtorch::Checkpoint checkpoint = arguments.open();
  std::filesystem::path out = arguments.out;
  if (arguments.quantize.empty()) {
    if (out.extension() == ".gguf")
      throw bigtorch::Error("a GGUF file is written only with --quantize");
    bigtorch::save_tensors(checkpoint.tensors(), out, options);
  } else {
    if (out.extension() != ".gguf") out /= "model.gguf";
    bigtorch::save_gguf(checkpoint.tensors(), out,
                        {arguments.quantize, checkpoint.gguf(), options.progress});
  }
  std::cout << "wrote " << checkpoint.tensors().size() << " tensors to "
            << bigtorch::printable(out.string()) << '\n';
  const auto is_packed = [](const auto& item) {
    return bigtorch::packing_of(item.second).has_value();
  };
  const auto decoded = std::ranges::count_if(checkpoint.tensors(), is_packed);
  if (decoded > 0 && arguments.quantize.empty() && checkpoint.gguf().empty()) {
    std::cout << "quantised weights written as their values: " << decoded
              << " (--keep-codes copies their codes and scales instead)\n";
  }
  print_left_out(checkpoint);
}

void show_plan(const Arguments& arguments) {
  const auto show = arguments.json ? plan_as_json : plan;
  bigtorch::LoadOptions options{.max_memory = bigtorch::parse_max_memory(arguments.max_memory),
                                .key = arguments.key};
  if (!arguments.dtype.empty()) options.dtype = bigtorch::parse_dtype(arguments.dtype);
  if (!arguments.program.empty())
    return show(bigtorch::preview_load(bigtorch::ExportedModule(arguments.program), arguments.path,
                                       options),
                true);
  if (std::filesystem::path(arguments.path).extension() == ".pt2") {
    const bigtorch::ExportedModule model(arguments.path);
    return show(bigtorch::preview_plan(bigtorch::ModuleTree(model), options.max_memory), true);
  }
  show(bigtorch::preview_plan(bigtorch::tree_of_names(arguments.open().tensors()),
                              options.max_memory),
       false);
}

void define(CLI::App& app, Arguments& arguments) {
  app.description("Inspect, plan for and convert checkpoints.")->require_subcommand(1);
  const auto command = [&](const char* name, const char* description) {
    CLI::App* sub = app.add_subcommand(name, description);
    sub->add_option("path", arguments.path,
                    "A file, an index, a folder, or a model id in the local cache")
        ->required();
    // Bound to the optional itself, an empty key would count as none.
    sub->add_option_function<std::string>(
        "--key", [&arguments](const std::string& key) { arguments.key = key; },
        "The entry of a nested file that holds the weights");
    sub->add_flag("--allow-partial", arguments.allow_partial, "Take one shard without the others");
    sub->add_flag("--keep-codes", arguments.keep_codes,
                  "Take a quantised weight's codes and scales, not its values");
    return sub;
  };

  CLI::App* sub = command("inspect", "Show sizes, dtypes and shards");
  sub->add_flag("--json", arguments.json);
  sub->callback([&] {
    // Looking at one shard is harmless, and the output says that it is one.
    arguments.allow_partial = true;
    (arguments.json ? inspect_as_json : inspect)(arguments.open());
  });

  sub = command("plan", "Show what would go where");
  sub->add_option("--max-memory", arguments.max_memory,
                  "As in 0=10GiB,cpu=2GB. Default: what is free");
  CLI::Option* program = sub->add_option("--program", arguments.program,
                                         "The model's .pt2 file, which has its classes and ties");
  sub->add_option("--dtype", arguments.dtype, "For the weights. Default: that of the export")
      ->needs(program);
  sub->add_flag("--json", arguments.json);
  sub->callback([&] { show_plan(arguments); });

  sub = command("convert", "Rewrite as safetensors, or quantise into a GGUF file");
  sub->add_option("out", arguments.out, "A folder, or with --quantize a .gguf file")->required();
  sub->add_option("--quantize", arguments.quantize, "q8_0 or q4_k")
      ->excludes(sub->add_option("--dtype", arguments.dtype, "For floating-point tensors"))
      ->excludes(
          sub->add_option("--max-shard-size", arguments.max_shard_size)->capture_default_str());
  sub->callback([&] { convert(arguments); });

  define_run(app);
}

}  // namespace
}  // namespace cli

int main(int argc, char** argv) {
  cli::Arguments arguments;
  return terminal::run_program("bigtorch", argc, argv,
                               [&](CLI::App& app) { cli::define(app, arguments); });
}
