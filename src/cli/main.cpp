// bigtorch: inspect, plan for and convert checkpoints.

#include "convert.h"
#include "flags.h"
#include "inspect.h"
#include "plan.h"
#include "run.h"

namespace cli {
namespace {

struct Arguments {
  std::string path;
  bigtorch::CheckpointOptions options;
  bool json = false;
  std::string max_memory;
  std::string program;
  std::string dtype;
  ConvertArguments convert;

  [[nodiscard]] bigtorch::Checkpoint open() const { return bigtorch::Checkpoint(path, options); }
};

/// A command that takes a checkpoint.
CLI::App* add_command(CLI::App& app, const char* name, const char* description,
                      Arguments& arguments) {
  bigtorch::CheckpointOptions& options = arguments.options;
  CLI::App* sub = app.add_subcommand(name, description);
  sub->add_option("path", arguments.path,
                  "A file, an index, a folder, or a model id in the local cache")
      ->required();
  terminal::add_location_flags(*sub, options);
  // Bound to the optional itself, an empty key would count as none.
  sub->add_option_function<std::string>(
      "--key", [&options](const std::string& key) { options.key = key; },
      "The entry of a nested checkpoint that holds the weights");
  sub->add_flag("--allow-partial", options.allow_partial, "Take one shard without the others");
  sub->add_flag("--keep-codes", options.keep_codes,
                "Take a quantised weight's codes and scales, not its values");
  return sub;
}

void show_plan(const Arguments& arguments) {
  const auto show = arguments.json ? plan_as_json : plan;
  bigtorch::LoadOptions options{.max_memory = bigtorch::parse_max_memory(arguments.max_memory),
                                .key = arguments.options.key};
  terminal::copy_location(arguments.options, options);
  options.dtype = terminal::dtype_if_given(arguments.dtype);
  const bool is_program = bigtorch::is_exported_program(arguments.path);
  if ((is_program || !arguments.program.empty()) &&
      (arguments.options.keep_codes || arguments.options.allow_partial)) {
    throw bigtorch::Error(
        "--keep-codes and --allow-partial do not apply to a program, whose parameters decide what "
        "is taken from the checkpoint");
  }
  if (!arguments.program.empty())
    return show(bigtorch::preview_load(bigtorch::ExportedModule(arguments.program), arguments.path,
                                       options),
                true);
  if (is_program) {
    const bigtorch::ExportedModule model(arguments.path);
    return show(bigtorch::preview_plan(bigtorch::ModuleTree(model), options.max_memory), true);
  }
  show(bigtorch::preview_plan(bigtorch::tree_of_names(arguments.open().tensors()),
                              options.max_memory),
       false);
}

void define(CLI::App& app, Arguments& arguments) {
  app.description("Inspect, plan for and convert checkpoints.")->require_subcommand(1);
  CLI::App* sub = add_command(app, "inspect", "Show sizes, dtypes and shards", arguments);
  sub->add_flag("--json", arguments.json);
  sub->callback([&] {
    // Looking at one shard is harmless, and the output says that it is one.
    arguments.options.allow_partial = true;
    (arguments.json ? inspect_as_json : inspect)(arguments.open());
  });

  sub = add_command(app, "plan", "Show what would go where", arguments);
  terminal::add_max_memory_flag(*sub, arguments.max_memory);
  CLI::Option* program = sub->add_option("--program", arguments.program,
                                         "The model's .pt2 file, which has its classes and ties");
  sub->add_option("--dtype", arguments.dtype, "For the weights. Default: that of the export")
      ->needs(program);
  sub->add_flag("--json", arguments.json);
  sub->callback([&] { show_plan(arguments); });

  sub = add_command(app, "convert", "Rewrite as safetensors, or quantise into a GGUF file",
                    arguments);
  sub->add_option("out", arguments.convert.out, "A folder, or with --quantize a .gguf file")
      ->required();
  sub->add_option("--quantize", arguments.convert.quantize, "q8_0 or q4_k")
      ->excludes(sub->add_option("--dtype", arguments.convert.dtype, "For floating-point tensors"))
      ->excludes(sub->add_option("--max-shard-size", arguments.convert.max_shard_size)
                     ->capture_default_str());
  sub->callback([&] { convert(arguments.path, arguments.options, arguments.convert); });
  define_run(app);
}

}  // namespace
}  // namespace cli

int main(int argc, char** argv) {
  cli::Arguments arguments;
  return terminal::run_program("bigtorch", argc, argv,
                               [&](CLI::App& app) { cli::define(app, arguments); });
}
